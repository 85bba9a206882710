image:
  # Required: no image is published. docs/deployment.md says how to build one.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  # Names of Secrets.
  pullSecrets: []

replicaCount: 2

# A Secret that you make, with the key `kubeconfig`. Its other keys are ../upstream/<key> in the config.
upstreamSecret: vwproxy-upstream

# vwproxy's config (docs/configuration.md), merged over the chart's listen, admin and upstream keys.
config:
  log: {format: json, access: replicas}
  replicas: []

tls:
  # A Secret with tls.crt, tls.key and ca.crt. If empty, cert-manager makes a CA and a certificate.
  existingSecret: ""
  # More names for cert-manager's certificate: those under which clients outside the cluster reach it.
  dnsNames: []

service:
  type: ClusterIP
  annotations: {}

# The admin and webhook ports have no authentication, so each is open to one namespace only.
networkPolicy:
  enabled: true
  monitoringNamespace: monitoring
  apiServerNamespace: kcp

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}

# Serves the admission webhook, behind the Service <release>-webhook.
webhook:
  enabled: false

# Room for the default limits.cacheMegabytes and some 20,000 watches. docs/deployment.md has the sums.
resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}

# A volume mounted at /etc/vwproxy/<name> is ../<name> in the config.
extraVolumes: []
extraVolumeMounts: []

nodeSelector: {}
tolerations: []
