# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
replicas:
  - name: ca-bundle
    group: ""
    resource: configmaps
    source: {workspace: "root:provider"}
    cache: true
    labelSelector: shared=true
    fromNamespace: platform-trust
    merge: true
    consumers: {paths: ["root:tenants:**"]}
