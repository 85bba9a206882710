# What vwproxy's own identity needs. Apply it once per shard, in system:admin, where it
# holds for every workspace. On a plain cluster, apply it as it is.
#
# Also grant get, list and watch on each replica's type in its source workspace,
# or, for source.endpointSlice, on apiexports/content in the export's workspace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwproxy
rules:
  # Entering a workspace, which includes reading its discovery and OpenAPI.
  - nonResourceURLs: [/]
    verbs: [access]
  # Verifying paths, and noticing that a workspace is gone.
  - apiGroups: [core.kcp.io]
    resources: [logicalclusters]
    verbs: [get, list, watch]
  # Filtering.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # consumers.boundTo, and finding virtual resources.
  - apiGroups: [apis.kcp.io]
    resources: [apibindings]
    verbs: [list, watch]
  - apiGroups: [apis.kcp.io]
    resources: [apiexports]
    verbs: [get]
  # consumers.types. `vwproxy check` lists, to find the workspaces that match.
  - apiGroups: [tenancy.kcp.io]
    resources: [workspaces]
    verbs: [get, list]
  # Matching published endpoint URLs to their shards.
  - apiGroups: [core.kcp.io]
    resources: [shards]
    verbs: [list]
  # source.endpointSlice, under the names of every release.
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
