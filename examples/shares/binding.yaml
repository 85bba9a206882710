apiVersion: apis.kcp.io/v1alpha1
kind: APIBinding
metadata: {name: catalog}
spec:
  reference:
    export: {path: "root:provider", name: catalog}
