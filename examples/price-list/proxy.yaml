# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
replicas:
  - name: prices
    group: billing.example.com
    resource: prices
    source: {workspace: "root:provider"}
    cache: true
    fromNamespace: default
    keep:
      - [spec, hourly]
    consumers: {paths: ["root:tenants:*"]}
