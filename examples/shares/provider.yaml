# Lets this workspace have Shares.
apiVersion: apis.kcp.io/v1alpha1
kind: APIBinding
metadata: {name: shares}
spec:
  reference:
    export: {path: "root:vwproxy", name: sharing.vwproxy.io}
---
# Tenants bind this export to get the Share. It needs no types of its own.
apiVersion: apis.kcp.io/v1alpha1
kind: APIExport
metadata: {name: catalog}
spec: {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bind-catalog}
rules:
  - {apiGroups: [apis.kcp.io], resources: [apiexports], resourceNames: [catalog], verbs: [bind]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bind-catalog}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bind-catalog}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: bob}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: plans.catalog.example.com}
spec:
  group: catalog.example.com
  scope: Cluster
  names: {kind: Plan, plural: plans}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Cores, type: integer, jsonPath: .spec.cores}
        - {name: Cost, type: string, jsonPath: .spec.cost}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                cores: {type: integer}
                cost: {type: string}
