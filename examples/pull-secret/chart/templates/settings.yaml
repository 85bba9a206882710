apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-settings
stringData:
  greeting: {{ .Values.greeting | quote }}
