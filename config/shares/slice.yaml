# Has the export's URL on each shard. kcp 0.26 makes no slice by itself.
# kcp refuses this object for a moment after the export is created, so the file sorts last.
apiVersion: apis.kcp.io/v1alpha1
kind: APIExportEndpointSlice
metadata:
  name: vwproxy
spec:
  export: {name: sharing.vwproxy.io}
