# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
replicas:
  - &base
    name: base
    group: cloud.example.com
    resource: instancetypes
    source: {workspace: "root:provider"}
    cache: true
    labelSelector: tier=base
    consumers: {paths: ["root:tenants:*"]}
  - <<: *base
    name: premium
    labelSelector: tier=premium
    consumers: {paths: ["root:tenants:globex"]}
  - <<: *base
    name: offers
    labelSelector: tier=offer
    consumerLabel: cloud.example.com/offered-to
log: {access: replicas}
