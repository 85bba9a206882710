apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: vwproxy
          image: vwproxy
          # A native sidecar: it starts before the application, and stops after it.
          restartPolicy: Always
          args: [serve, --config, /etc/vwproxy/config/config.yaml]
          # The admin port opens once the kubeconfig is written. It is on loopback, out of the kubelet's reach.
          startupProbe:
            exec:
              command: [/vwproxy, status, --admin, "127.0.0.1:19090"]
            periodSeconds: 1
            timeoutSeconds: 45
            failureThreshold: 60
          # Room for the default limits.cacheMegabytes. docs/deployment.md has the sums.
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 768Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: vwproxy-config, mountPath: /etc/vwproxy/config, readOnly: true}
            - {name: vwproxy-upstream, mountPath: /etc/vwproxy/upstream, readOnly: true}
            - {name: vwproxy-state, mountPath: /var/run/vwproxy}
      volumes:
        - name: vwproxy-config
          configMap: {name: vwproxy-sidecar}
        - name: vwproxy-upstream
          secret: {secretName: vwproxy-upstream}
        - name: vwproxy-state
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
