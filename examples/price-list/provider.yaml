apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prices.billing.example.com}
spec:
  group: billing.example.com
  scope: Namespaced
  names: {kind: Price, plural: prices}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Hourly, type: string, jsonPath: .spec.hourly}
        - {name: Cost, type: string, jsonPath: .spec.cost}
        - {name: Margin, type: string, jsonPath: .spec.margin}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                hourly: {type: string, description: What a tenant pays for an hour.}
                cost: {type: string, description: What that hour costs the provider.}
                margin: {type: string, description: What the provider keeps.}
---
# The proxy needs this one namespace only.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: prices-reader, namespace: default}
rules:
  - {apiGroups: [billing.example.com], resources: [prices], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: vwproxy, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: prices-reader}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: vwproxy}
