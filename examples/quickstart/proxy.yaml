# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
replicas:
  - name: instance-types
    group: cloud.example.com
    resource: instancetypes
    source: {workspace: "root:provider"}
    cache: true
    consumers: {paths: ["root:consumer"]}
