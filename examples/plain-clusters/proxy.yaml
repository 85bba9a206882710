# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
clusters:
  - {path: hub, kubeconfig: vwproxy-in-hub.kubeconfig}
  - {path: edge, kubeconfig: vwproxy-in-edge.kubeconfig}
# So that a kubeconfig for the edge needs no /clusters/edge.
defaultWorkspace: edge
replicas:
  - name: settings
    group: ""
    resource: configmaps
    source: {workspace: hub}
    labelSelector: shared=true
    namespaces: [team-a, team-b]
    consumers: {paths: [edge]}
