# What vwproxy needs for systemBindings, beside rbac.yaml. Apply it once per shard, in system:admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwproxy-system-bindings
rules:
  # In each workspace, at its first create.
  - apiGroups: [apis.kcp.io]
    resources: [apibindings]
    verbs: [create]
  # In the export's workspace. Name your own exports.
  - apiGroups: [apis.kcp.io]
    resources: [apiexports]
    resourceNames: [databases]
    verbs: [bind]
  - apiGroups: [apis.kcp.io]
    resources: [apiresourceschemas]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vwproxy-system-bindings
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vwproxy-system-bindings}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
