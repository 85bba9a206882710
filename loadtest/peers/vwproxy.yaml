# The driver gives the addresses and the kubeconfig as flags, and fills in the word between @ signs.
listen:
  tls: {certFile: tls.crt, keyFile: tls.key, caFile: ca.crt}
replicas:
  - name: widgets
    group: example.io
    resource: widgets
    source: {workspace: "root:provider"}
    consumers: {paths: ["root:*"]}
    # @KEYS@
# The limits are raised instead of switched off, so that the figures include the cost of the limiter.
limits:
  perCaller: {requestsPerSecond: 1000000}
  perWorkspace: {requestsPerSecond: 1000000}
