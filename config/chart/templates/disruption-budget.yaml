apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "vwproxy.metadata" (list . "") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "vwproxy.labels" . | nindent 6 }}
