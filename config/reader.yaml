# Lets the members of every workspace read a replica, with no role in any of them. Put your replicas'
# types in it, and apply it once per shard, in system:admin.
#
# It lets nobody into a workspace: that takes the verb access there. But it holds in every workspace
# of the shard, the source included, so name no type here that tenants also store themselves.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vwproxy-replica-reader
rules:
  - apiGroups: [cloud.example.com]
    resources: [instancetypes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vwproxy-replica-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vwproxy-replica-reader}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
