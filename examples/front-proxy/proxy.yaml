# yaml-language-server: $schema=../../config/schema.json
# Optional: what vwproxy adds to kcp-front-proxy's flags.
apiVersion: vwproxy/v1
kind: ProxyConfig
apiPolicies:
  - workspaces: {paths: ["root:team"]}
    hide: [{group: apis.kcp.io, resources: [apiexports]}]
