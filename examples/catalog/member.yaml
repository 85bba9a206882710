# Lets alice into a workspace, by a role that kcp has built in.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: members}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kcp:workspace:access"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: alice}
