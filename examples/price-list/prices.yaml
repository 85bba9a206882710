apiVersion: billing.example.com/v1
kind: Price
metadata: {name: small, namespace: default}
spec: {hourly: "0.10", cost: "0.06", margin: "40%"}
---
apiVersion: billing.example.com/v1
kind: Price
metadata: {name: large, namespace: default}
spec: {hourly: "2.00", cost: "1.50", margin: "25%"}
