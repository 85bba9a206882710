apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: vwproxy
spec:
  # The alerts expect job="vwproxy".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: vwproxy, app.kubernetes.io/component: admin}
  endpoints:
    - {port: admin, path: /metrics}
