# In the namespace default, which every workspace has.
apiVersion: cloud.example.com/v1
kind: InstanceType
metadata: {name: small, namespace: default, labels: {tier: base}}
spec: {cores: 2}
---
apiVersion: cloud.example.com/v1
kind: InstanceType
metadata: {name: large, namespace: default, labels: {tier: premium}}
spec: {cores: 64}
---
apiVersion: cloud.example.com/v1
kind: InstanceType
metadata: {name: custom, namespace: default, labels: {tier: offer}}
spec: {cores: 128}
