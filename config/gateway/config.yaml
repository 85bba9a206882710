# yaml-language-server: $schema=../schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
listen:
  address: ":8443"
  tls: {certFile: ../tls/tls.crt, keyFile: ../tls/tls.key, caFile: ../tls/ca.crt}
admin:
  address: ":9090"
upstream:
  kubeconfig: ../upstream/kubeconfig
log: {format: json, access: replicas}
replicas: []
