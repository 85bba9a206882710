# A FrontProxy of kcp-operator that runs vwproxy in kcp-front-proxy's place. If you have one, copy only spec.image.
#   kubectl -n kcp apply -f kcp-operator.yaml
apiVersion: operator.kcp.io/v1alpha1
kind: FrontProxy
metadata:
  name: front-proxy
spec:
  rootShard:
    ref: {name: root}
  external: {hostname: kcp.example.com, port: 6443}
  image:
    repository: registry.example.com/vwproxy
    # The operator reads a tag such as 0.1.0 as an old kcp, and leaves out the --requestheader-* flags, which mounts
    # need. A tag that is no version keeps them.
    tag: vwproxy-0.1.0
