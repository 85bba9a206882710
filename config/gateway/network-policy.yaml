# The admin port has no authentication, and /status names workspaces.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vwproxy
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vwproxy}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: https}]
    - ports: [{port: admin}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
