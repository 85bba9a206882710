apiVersion: v1
kind: Service
metadata:
  name: vwproxy
spec:
  selector: {app.kubernetes.io/name: vwproxy}
  ports:
    - {name: https, port: 443, targetPort: https}
---
# Apart, so that making the other a LoadBalancer does not publish the admin port.
apiVersion: v1
kind: Service
metadata:
  name: vwproxy-admin
  labels: {app.kubernetes.io/component: admin}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: vwproxy}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
