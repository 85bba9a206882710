# The permissions for Shares. Apply this folder in shares.workspace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwproxy-shares
rules:
  # To find the export's endpoint on each shard.
  - apiGroups: [apis.kcp.io]
    resources: [apiexportendpointslices]
    verbs: [list, watch]
  # To watch all providers' Shares at those endpoints, and to write their status.
  - apiGroups: [apis.kcp.io]
    resources: [apiexports/content]
    resourceNames: [sharing.vwproxy.io]
    verbs: [list, watch, patch]
  # kcp shows other shards only the roles of this workspace, and they check access to it too.
  - nonResourceURLs: [/]
    verbs: [access]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vwproxy-shares
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vwproxy-shares}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
---
# Bind this role to whoever may publish Shares.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwproxy-share-provider
rules:
  - apiGroups: [apis.kcp.io]
    resources: [apiexports]
    resourceNames: [sharing.vwproxy.io]
    verbs: [bind]
