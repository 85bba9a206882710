# yaml-language-server: $schema=schema.json
# A gateway: callers send their own tokens. docs/configuration.md describes every key.
apiVersion: vwproxy/v1
kind: ProxyConfig
listen:
  address: 127.0.0.1:8443
admin:
  address: 127.0.0.1:9090
upstream:
  kubeconfig: kcp.kubeconfig
replicas:
  # A catalog: each tenant sees the instance types in the namespaces that it has.
  - name: instance-types
    group: cloud.example.com
    resource: instancetypes
    source: {workspace: "root:provider"}
    cache: true
    consumers:
      paths: ["root:tenants:*"]
      except: ["root:tenants:staff"]

  # ConfigMaps of one namespace of the provider, in every namespace of a tenant and beside the tenant's own.
  - name: ca-bundle
    group: ""
    resource: configmaps
    source: {workspace: "root:provider"}
    cache: true
    labelSelector: shared=true
    fromNamespace: platform-trust
    merge: true
    consumers:
      paths: ["root:tenants:**"]

  # Shared with every workspace that has an APIBinding to the provider's APIExport.
  - name: images
    group: cloud.example.com
    resource: images
    source: {workspace: "root:provider"}
    cache: true
    consumers:
      boundTo: {workspace: "root:provider", export: catalog}
