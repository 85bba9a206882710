apiVersion: v1
kind: Secret
metadata: {name: registry, namespace: default, labels: {shared: "true"}}
type: kubernetes.io/dockerconfigjson
stringData:
  .dockerconfigjson: '{"auths": {"registry.example.com": {"username": "tenants", "password": "example"}}}'
---
# The proxy needs this one namespace only.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: secrets-reader, namespace: default}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: vwproxy, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: secrets-reader}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
