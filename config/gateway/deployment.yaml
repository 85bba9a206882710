apiVersion: apps/v1
kind: Deployment
metadata:
  name: vwproxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: vwproxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vwproxy}
    spec:
      # It talks to kcp, never to the cluster that it runs in.
      automountServiceAccountToken: false
      # The preStop pause, timeouts.shutdownSeconds, and a margin.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: vwproxy}
      containers:
        - name: vwproxy
          image: vwproxy
          args: [serve, --config, /etc/vwproxy/config/config.yaml]
          ports:
            - {name: https, containerPort: 8443}
            - {name: admin, containerPort: 9090}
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
          # Room for the default limits.cacheMegabytes and some 20,000 watches. docs/deployment.md has the sums.
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath: the kubelet would never update it.
          volumeMounts:
            - {name: config, mountPath: /etc/vwproxy/config, readOnly: true}
            - {name: tls, mountPath: /etc/vwproxy/tls, readOnly: true}
            - {name: upstream, mountPath: /etc/vwproxy/upstream, readOnly: true}
      volumes:
        - name: config
          configMap: {name: vwproxy}
        - name: tls
          secret: {secretName: vwproxy-tls}
        - name: upstream
          secret: {secretName: vwproxy-upstream}
