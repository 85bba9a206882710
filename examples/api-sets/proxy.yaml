# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
apiPolicies:
  # Root is for running the platform. Nobody is to define types there.
  - workspaces: {types: ["root:root"]}
    hide:
      - {group: apiextensions.k8s.io}
  # An organization holds workspaces, and who may enter them.
  - workspaces: {types: ["root:organization"]}
    only:
      - {group: tenancy.kcp.io, resources: [workspaces]}
      - {group: rbac.authorization.k8s.io, resources: [clusterroles, clusterrolebindings]}
      - {group: authorization.k8s.io, resources: [selfsubjectaccessreviews]}   # kubectl auth can-i
  # A team uses APIs. It offers none, and has no workspaces below it.
  - workspaces: {types: ["root:universal"]}
    hide:
      - {group: apis.kcp.io, resources: [apiexports, apiexportendpointslices, apiresourceschemas]}
      - {group: tenancy.kcp.io}
