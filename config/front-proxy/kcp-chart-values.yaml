# Values for kcp's Helm chart that put vwproxy in kcp-front-proxy's place. Pass them after your own:
#   helm upgrade kcp kcp/kcp -n kcp -f your-values.yaml -f kcp-chart-values.yaml
kcpFrontProxy:
  image: registry.example.com/vwproxy
  # The chart reads a tag such as 0.1.0 as an old kcp, and leaves out the --requestheader-* flags, which mounts need.
  # A tag that is no version keeps them.
  tag: vwproxy-0.1.0
