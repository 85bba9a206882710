apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: instancetypes.cloud.example.com}
spec:
  group: cloud.example.com
  scope: Namespaced
  names: {kind: InstanceType, plural: instancetypes, shortNames: [it]}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Cores, type: integer, jsonPath: .spec.cores}
      schema:
        openAPIV3Schema:
          type: object
          description: A size of machine that the provider offers.
          properties:
            spec:
              type: object
              properties:
                cores: {type: integer, description: The number of CPU cores.}
---
# The proxy reads the source with its own identity.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: instancetypes-reader}
rules:
  - {apiGroups: [cloud.example.com], resources: [instancetypes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: vwproxy-reads-instancetypes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: instancetypes-reader}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
---
apiVersion: v1
kind: Namespace
metadata: {name: exists-only-in-provider}
---
# Only here to be bound, so that there is an APIBinding to stamp. Replicas need no export.
apiVersion: apis.kcp.io/v1alpha1
kind: APIExport
metadata: {name: catalog}
