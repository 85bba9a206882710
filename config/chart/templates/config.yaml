# The pods carry no checksum of it: the proxy reloads the file, and new pods would drop their watches.
apiVersion: v1
kind: ConfigMap
{{ include "vwproxy.metadata" (list . "") }}
data:
  {{- /* Of the characters that would end this block, JSON leaves only U+0085 unescaped. */}}
  config.yaml: |
    {{- include "vwproxy.config" . | replace "\u0085" "\\u0085" | nindent 4 }}
