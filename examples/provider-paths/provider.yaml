apiVersion: apis.kcp.io/v1alpha1
kind: APIExport
metadata: {name: catalog}
---
apiVersion: apis.kcp.io/v1alpha1
kind: APIExportEndpointSlice
metadata: {name: consumers}
spec:
  export: {path: "root:provider", name: catalog}
---
# The provider's controller runs as alice.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: controller}
rules:
  - {nonResourceURLs: [/], verbs: [access]}
  - {apiGroups: [apis.kcp.io], resources: [apiexportendpointslices], verbs: [get, list, watch]}
  - {apiGroups: [apis.kcp.io], resources: [apiexports/content], resourceNames: [catalog], verbs: ["*"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: controller}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: alice}
