apiVersion: apis.kcp.io/v1alpha1
kind: APIResourceSchema
metadata: {name: v1.databases.db.example.com}
spec:
  group: db.example.com
  scope: Namespaced
  names: {kind: Database, listKind: DatabaseList, plural: databases, singular: database}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        type: object
        description: A database that the provider runs.
        properties:
          spec:
            type: object
            properties:
              cores: {type: integer, description: The number of CPU cores.}
              classRef:
                type: object
                required: [kind, name]
                properties: {apiVersion: {type: string}, kind: {type: string}, name: {type: string}, namespace: {type: string}}
              policyRef:
                type: object
                properties: {name: {type: string}}
---
apiVersion: apis.kcp.io/v1alpha1
kind: APIExport
metadata: {name: databases}
spec:
  latestResourceSchemas: [v1.databases.db.example.com]
