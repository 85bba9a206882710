{{- $config := include "vwproxy.config" . | fromJson -}}
apiVersion: apps/v1
kind: Deployment
{{ include "vwproxy.metadata" (list . "") }}
spec:
  replicas: {{ int .Values.replicaCount }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "vwproxy.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "vwproxy.labels" . | nindent 8 }}
    spec:
      # It talks to kcp, never to the cluster that it runs in.
      automountServiceAccountToken: false
      # The preStop pause, timeouts.shutdownSeconds, and a margin.
      terminationGracePeriodSeconds: {{ add 5 (($config.timeouts).shutdownSeconds | default 25) 5 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "vwproxy.labels" . | nindent 14 }}
      containers:
        - name: vwproxy
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          args: [serve, --config, /etc/vwproxy/config/config.yaml]
          # These follow the config. A new address needs a restart, and so gets new pods.
          ports:
            - {name: https, containerPort: {{ include "vwproxy.port" $config.listen }}}
            - {name: admin, containerPort: {{ include "vwproxy.port" $config.admin }}}
            {{- with ($config.admission).webhook }}
            - {name: webhook, containerPort: {{ include "vwproxy.port" . }}}
            {{- end }}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The Service stops sending new connections before the port closes.
            preStop:
              sleep: {seconds: 5}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath: the kubelet would never update it.
          volumeMounts:
            - {name: config, mountPath: /etc/vwproxy/config, readOnly: true}
            - {name: tls, mountPath: /etc/vwproxy/tls, readOnly: true}
            - {name: upstream, mountPath: /etc/vwproxy/upstream, readOnly: true}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ quote .Release.Name }}}
        - name: tls
          secret: {secretName: {{ .Values.tls.existingSecret | default (print .Release.Name "-tls") | quote }}}
        - name: upstream
          secret: {secretName: {{ quote .Values.upstreamSecret }}}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
