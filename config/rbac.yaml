# What vwproxy's own identity needs. Apply it once per shard, in system:admin, where it
# holds for every workspace. On a plain cluster, apply it as it is.
#
# Also grant get, list and watch on each replica's type in its source workspace.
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
  # Only for `vwproxy check`, to find the workspaces that a pattern matches.
  - apiGroups: [tenancy.kcp.io]
    resources: [workspaces]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vwproxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vwproxy}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
