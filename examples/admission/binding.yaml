apiVersion: apis.kcp.io/v1alpha1
kind: APIBinding
metadata: {name: databases}
spec:
  reference: {export: {path: "root:provider", name: databases}}
