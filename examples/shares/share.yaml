apiVersion: sharing.vwproxy.io/v1alpha1
kind: Share
metadata: {name: plans}
spec:
  group: catalog.example.com
  resource: plans
  export: catalog
  all: true
  keep: [[spec, cores]]
