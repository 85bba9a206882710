# yaml-language-server: $schema=schema.json
# A sidecar: the application uses .vwproxy/kubeconfig, and runs as the user in app.kubeconfig.
apiVersion: vwproxy/v1
kind: ProxyConfig
mode: sidecar
upstream:
  kubeconfig: kcp.kubeconfig
sidecar:
  kubeconfig: app.kubeconfig
defaultWorkspace: root:consumer
replicas:
  - name: instance-types
    group: cloud.example.com
    resource: instancetypes
    source: {workspace: "root:provider"}
    cache: true
    consumers:
      paths: ["root:consumer"]
