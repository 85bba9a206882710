{{/* The labels of every object, which also select the pods. */}}
{{- define "vwproxy.labels" -}}
app.kubernetes.io/name: vwproxy
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* An object's metadata: list ROOT NAME_SUFFIX. The labels come last, so that more can follow. */}}
{{- define "vwproxy.metadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ print $root.Release.Name (last .) | quote }}
  namespace: {{ quote $root.Release.Namespace }}
  labels:
    {{- include "vwproxy.labels" $root | nindent 4 }}
{{- end }}

{{- define "vwproxy.requiredConfig" -}}
apiVersion: vwproxy/v1
kind: ProxyConfig
listen:
  address: ":8443"
  tls: {certFile: ../tls/tls.crt, keyFile: ../tls/tls.key, caFile: ../tls/ca.crt}
admin:
  address: ":9090"
upstream:
  kubeconfig: ../upstream/kubeconfig
{{- if .Values.webhook.enabled }}
admission:
  webhook: {address: ":9443"}
{{- end }}
{{- end }}

{{/* As JSON: Helm writes YAML 1.1, in which vwproxy would read some strings differently. */}}
{{- define "vwproxy.config" -}}
{{ mergeOverwrite (include "vwproxy.requiredConfig" . | fromYaml) (.Values.config | default dict) | toPrettyJson }}
{{- end }}

{{/* The port of a section of the config that has an address. */}}
{{- define "vwproxy.port" -}}
{{ .address | toString | splitList ":" | last | atoi }}
{{- end }}
