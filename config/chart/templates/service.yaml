apiVersion: v1
kind: Service
{{ include "vwproxy.metadata" (list . "") }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ quote .Values.service.type }}
  selector:
    {{- include "vwproxy.labels" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
# Apart, so that making the other a LoadBalancer does not publish the admin port.
apiVersion: v1
kind: Service
{{ include "vwproxy.metadata" (list . "-admin") }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "vwproxy.labels" . | nindent 4 }}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
{{- if .Values.webhook.enabled }}
---
# Apart, for the same reason.
apiVersion: v1
kind: Service
{{ include "vwproxy.metadata" (list . "-webhook") }}
spec:
  selector:
    {{- include "vwproxy.labels" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
{{- end }}
