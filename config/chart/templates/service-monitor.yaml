{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ mergeOverwrite (include "vwproxy.labels" . | fromYaml) (.Values.serviceMonitor.labels | default dict) | toJson }}
spec:
  # The alerts expect job="vwproxy".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "vwproxy.labels" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - {port: admin, path: /metrics}
{{- end }}
