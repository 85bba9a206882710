apiVersion: tenancy.kcp.io/v1alpha1
kind: Workspace
metadata: {name: provider}
spec: {type: {name: universal, path: root}}
---
apiVersion: tenancy.kcp.io/v1alpha1
kind: Workspace
metadata: {name: consumer}
spec: {type: {name: universal, path: root}}
