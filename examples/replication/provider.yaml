# What kcp 0.32 needs to replicate plans.cloud.example.com, and vwproxy to read them by their slice.
# Apply it in the provider's workspace. docs/kcp.md has the replica's config.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: plans.cloud.example.com}
spec:
  group: cloud.example.com
  scope: Cluster
  names: {kind: Plan, listKind: PlanList, plural: plans, singular: plan}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# The type as consumers get it.
apiVersion: apis.kcp.io/v1alpha1
kind: APIResourceSchema
metadata: {name: r1.plans.cloud.example.com}
spec:
  group: cloud.example.com
  scope: Cluster
  names: {kind: Plan, listKind: PlanList, plural: plans, singular: plan}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: cache.kcp.io/v1alpha1
kind: CachedResource
metadata: {name: plans}
spec: {group: cloud.example.com, version: v1, resource: plans}
---
apiVersion: cache.kcp.io/v1alpha1
kind: CachedResourceEndpointSlice
metadata: {name: plans}
spec:
  cachedResource: {name: plans}
  export: {name: catalog}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: read-catalog}
rules:
  - apiGroups: [apis.kcp.io]
    resources: [apiexports/content]
    resourceNames: [catalog]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: vwproxy-catalog}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: read-catalog}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
