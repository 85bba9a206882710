apiVersion: db.example.com/v1
kind: Database
metadata: {name: orders}
spec:
  classRef: {name: premium}
---
# Gets the default.
apiVersion: db.example.com/v1
kind: Database
metadata: {name: scratch}
