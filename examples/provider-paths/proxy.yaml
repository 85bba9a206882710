# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
# The proxy adds kcp.io/path to APIBindings without any further config.
upstream:
  kubeconfig: vwproxy.kubeconfig
