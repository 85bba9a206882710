# Apart, so that making the gateway's Service a LoadBalancer does not publish this port.
apiVersion: v1
kind: Service
metadata:
  name: vwproxy-webhook
spec:
  selector: {app.kubernetes.io/name: vwproxy}
  ports:
    - {name: https, port: 443, targetPort: 9443}
---
# The port has no authentication. Name the namespace, or the addresses, of your API servers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vwproxy-webhook
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vwproxy}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9443}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kcp}
