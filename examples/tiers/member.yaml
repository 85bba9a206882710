# Gives alice access to a workspace, with one of kcp's built-in roles.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: members}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kcp:workspace:access"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: alice}
