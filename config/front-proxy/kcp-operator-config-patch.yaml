# Optional, after kcp-operator.yaml: gives vwproxy config.yaml.
#   kubectl -n kcp create configmap vwproxy --from-file config.yaml
#   kubectl -n kcp patch frontproxy front-proxy --type merge --patch-file kcp-operator-config-patch.yaml
# The patch replaces lists, so repeat here any entries that your FrontProxy has.
spec:
  extraArgs: [--config=/etc/vwproxy/config.yaml]
  extraVolumes:
    - name: vwproxy
      configMap: {name: vwproxy}
  extraVolumeMounts:
    - {name: vwproxy, mountPath: /etc/vwproxy, readOnly: true}
