# The driver gives the addresses and the kubeconfig as flags, and appends one of the other vwproxy-*.yaml files.
listen:
  tls: {certFile: tls.crt, keyFile: tls.key, caFile: ca.crt}
# The limits are raised instead of switched off, so that the figures include the cost of the limiter.
limits:
  perCaller: {requestsPerSecond: 1000000}
  perWorkspace: {requestsPerSecond: 1000000}
