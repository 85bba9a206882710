# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
mode: sidecar
upstream:
  kubeconfig: vwproxy.kubeconfig
sidecar:
  kubeconfig: alice.kubeconfig
defaultWorkspace: root:consumer
replicas:
  - name: instance-types
    group: cloud.example.com
    resource: instancetypes
    source: {workspace: "root:provider"}
    cache: true
    consumers: {paths: ["root:consumer"]}
