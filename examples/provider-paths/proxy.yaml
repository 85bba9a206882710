# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
# Stamping needs no rule.
upstream:
  kubeconfig: vwproxy.kubeconfig
