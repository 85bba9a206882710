# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
replicas:
  - name: pull-secret
    group: ""
    resource: secrets
    source: {workspace: "root:provider"}
    cache: true
    labelSelector: shared=true
    namespaces: [default]
    merge: true
    consumers: {paths: ["root:tenants:**"]}
