# The permissions of vwproxy's own identity. Apply this once per shard, in system:admin, whose roles
# apply in every workspace of the shard. On a plain cluster, apply it unchanged.
#
# Also grant get, list and watch on each replica's type in its source workspace,
# or, for source.endpointSlice, on apiexports/content in the export's workspace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwproxy
rules:
  # To access a workspace, which includes reading its discovery and OpenAPI.
  - nonResourceURLs: [/]
    verbs: [access]
  # To verify workspace paths, and to notice that a workspace was deleted.
  - apiGroups: [core.kcp.io]
    resources: [logicalclusters]
    verbs: [get, list, watch]
  # To filter replicas by each consumer's namespaces.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # For consumers.boundTo, and to find virtual resources.
  - apiGroups: [apis.kcp.io]
    resources: [apibindings]
    verbs: [list, watch]
  - apiGroups: [apis.kcp.io]
    resources: [apiexports]
    verbs: [get]
  # To notice that a workspace's types have changed. Without it, the proxy reads discovery every 5 s.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  # For consumers.types. `vwproxy check` uses list to find the workspaces that match.
  - apiGroups: [tenancy.kcp.io]
    resources: [workspaces]
    verbs: [get, list]
  # To match the URLs in endpoint slices to their shards.
  - apiGroups: [core.kcp.io]
    resources: [shards]
    verbs: [list]
  # For source.endpointSlice. The resource names differ between kcp releases.
  - apiGroups: [cache.kcp.io]
    resources:
      - cachedresources
      - cachedresourceendpointslices
      - clustercachedresources
      - clustercachedresourceendpointslices
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vwproxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vwproxy}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
