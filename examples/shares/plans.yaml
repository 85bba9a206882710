apiVersion: catalog.example.com/v1
kind: Plan
metadata: {name: small}
spec: {cores: 2, cost: "0.06"}
---
apiVersion: catalog.example.com/v1
kind: Plan
metadata: {name: large}
spec: {cores: 64, cost: "1.50"}
