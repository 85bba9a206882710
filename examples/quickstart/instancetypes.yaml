apiVersion: cloud.example.com/v1
kind: InstanceType
metadata: {name: small, namespace: default}
spec: {cores: 2}
---
apiVersion: cloud.example.com/v1
kind: InstanceType
metadata: {name: large, namespace: exists-only-in-provider}
spec: {cores: 64}
