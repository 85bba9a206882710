# The permissions that systemBindings needs in addition to rbac.yaml. Apply this once per shard, in system:admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwproxy-system-bindings
rules:
  # To create a workspace's APIBinding when the first object of the export's types is created there.
  - apiGroups: [apis.kcp.io]
    resources: [apibindings]
    verbs: [create]
  # To bind the APIExport, which is checked in the export's workspace. List your own exports.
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
