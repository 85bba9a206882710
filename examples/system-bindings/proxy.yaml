# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
systemBindings:
  - workspaces: {paths: ["root:acme", "root:globex"]}
    export: {workspace: "root:provider", name: databases}
