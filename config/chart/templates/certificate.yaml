{{- if not .Values.tls.existingSecret -}}
{{- $name := .Release.Name -}}
# A CA of its own, so that clients' kubeconfigs outlive each serving certificate.
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "vwproxy.metadata" (list . "-self-signed") }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "vwproxy.metadata" (list . "-ca") }}
spec:
  isCA: true
  commonName: vwproxy CA
  duration: 87600h
  secretName: {{ print $name "-ca" | quote }}
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: {{ print $name "-self-signed" | quote }}}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "vwproxy.metadata" (list . "-ca") }}
spec:
  ca: {secretName: {{ print $name "-ca" | quote }}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "vwproxy.metadata" (list . "") }}
spec:
  dnsNames:
    - {{ printf "%s.%s.svc" $name .Release.Namespace | quote }}
    - {{ printf "%s.%s.svc.cluster.local" $name .Release.Namespace | quote }}
    - localhost
    {{- if .Values.webhook.enabled }}
    - {{ printf "%s-webhook.%s.svc" $name .Release.Namespace | quote }}
    {{- end }}
    {{- range .Values.tls.dnsNames }}
    - {{ quote . }}
    {{- end }}
  secretName: {{ print $name "-tls" | quote }}
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  usages: [server auth, digital signature]
  issuerRef: {name: {{ print $name "-ca" | quote }}}
{{- end }}
