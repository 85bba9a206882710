# The application's own rights.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: app}
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [cloud.example.com], resources: [instancetypes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: app}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: app}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: alice}
