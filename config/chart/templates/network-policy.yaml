{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "vwproxy.metadata" (list . "") }}
spec:
  podSelector:
    matchLabels:
      {{- include "vwproxy.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: https}]
    - ports: [{port: admin}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.networkPolicy.monitoringNamespace }}}
    {{- if .Values.webhook.enabled }}
    - ports: [{port: webhook}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.networkPolicy.apiServerNamespace }}}
    {{- end }}
{{- end }}
