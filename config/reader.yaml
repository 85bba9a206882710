# Lets the users of every workspace read replicas, without a role in each workspace. List your replicas'
# types below, and apply this once per shard, in system:admin.
#
# Users still need the verb access in a workspace. This role applies in every workspace of the shard,
# including the source, so do not list a type that tenants also use for their own objects.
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
