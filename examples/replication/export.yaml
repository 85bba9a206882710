# Apply it after provider.yaml, with the CachedResource's status.identityHash in place of the placeholder.
apiVersion: apis.kcp.io/v1alpha2
kind: APIExport
metadata: {name: catalog}
spec:
  resources:
    - group: cloud.example.com
      name: plans
      schema: r1.plans.cloud.example.com
      storage:
        virtual:
          identityHash: IDENTITY_HASH
          reference: {apiGroup: cache.kcp.io, kind: CachedResourceEndpointSlice, name: plans}
