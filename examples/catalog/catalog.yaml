# In the namespace default, which every workspace has.
apiVersion: cloud.example.com/v1
kind: InstanceType
metadata: {name: small, namespace: default, labels: {published: "true"}}
spec: {cores: 2}
---
apiVersion: cloud.example.com/v1
kind: InstanceType
metadata: {name: draft, namespace: default}
spec: {cores: 128}
