# yaml-language-server: $schema=../schema.json
# For --config: replicas, Shares and policies. kcp-front-proxy's flags set upstream, mappings, listen.address,
# listen.tls and listen.clientCAFile, so this file must not have them.
apiVersion: vwproxy/v1
kind: ProxyConfig
replicas:
  - name: instance-types
    group: cloud.example.com
    resource: instancetypes
    source: {workspace: "root:provider"}
    cache: true
    consumers: {paths: ["root:tenants:*"]}
