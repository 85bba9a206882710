# Optional, after kcp-chart-values.yaml: gives vwproxy config.yaml.
#   kubectl -n kcp create configmap vwproxy --from-file config.yaml
#   helm upgrade kcp kcp/kcp -n kcp -f your-values.yaml -f kcp-chart-values.yaml -f kcp-chart-config-values.yaml
# Helm replaces lists, so repeat here any entries that your own values have.
kcpFrontProxy:
  extraFlags: [--config=/etc/vwproxy/config.yaml]
  extraVolumes:
    - name: vwproxy
      configMap: {name: vwproxy}
  extraVolumeMounts:
    - {name: vwproxy, mountPath: /etc/vwproxy, readOnly: true}
