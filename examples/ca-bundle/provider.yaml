apiVersion: v1
kind: Namespace
metadata: {name: platform-trust}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: ca-bundle, namespace: platform-trust, labels: {shared: "true"}}
data: {ca.crt: first-ca}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: rotation-plan, namespace: platform-trust}
data: {next: second-ca}
---
# The proxy needs this one namespace only.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: configmaps-reader, namespace: platform-trust}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: vwproxy, namespace: platform-trust}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: configmaps-reader}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
