# yaml-language-server: $schema=../schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
mode: sidecar
stateDir: /var/run/vwproxy
# Off the usual ports, which the application may want.
listen:
  address: 127.0.0.1:18443
admin:
  address: 127.0.0.1:19090
upstream:
  kubeconfig: ../upstream/kubeconfig
sidecar:
  # Its server URL ends in /clusters/<the application's workspace>.
  kubeconfig: ../upstream/app.kubeconfig
log: {format: json}
# The application has stopped by the time that a native sidecar is told to.
timeouts: {shutdownSeconds: 2}
replicas: []
