apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
  labels: {vwproxy/sidecar: "true"}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: app}
    spec:
      # One user for both containers, since the sidecar's kubeconfig has the mode 0600.
      securityContext:
        runAsUser: 65532
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: app
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
