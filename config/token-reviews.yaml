# The permission that vwproxy needs in addition to rbac.yaml to ask kcp whose a token is: for
# authentication.serviceAccounts, .workspaceOIDC and .otherTokens: review, and for tokens sent to mappings and mounts.
# Apply this once per shard, in system:admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwproxy-token-reviews
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vwproxy-token-reviews
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vwproxy-token-reviews}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
