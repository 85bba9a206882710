# What the Share's user may read.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: share-plans}
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [catalog.example.com], resources: [plans], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: share-plans}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: share-plans}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:vwproxy:share:plans"}
---
# Lets the proxy act as that user, and as no other.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: impersonate-share-plans}
rules:
  - {apiGroups: [""], resources: [users], resourceNames: ["system:vwproxy:share:plans"], verbs: [impersonate]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: impersonate-share-plans}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: impersonate-share-plans}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
