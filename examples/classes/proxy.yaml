# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
classes:
  - claim: {group: db.example.com, resource: databases}
    workspaces: {paths: ["root:on-gcp"]}
    default: standard
    choices:
      standard: {apiVersion: gcp.example.com/v1, kind: CloudSQLClass, name: small, namespace: platform}
      premium: {apiVersion: gcp.example.com/v1, kind: CloudSQLClass, name: regional, namespace: platform}
  - claim: {group: db.example.com, resource: databases}
    workspaces: {paths: ["root:on-aws"]}
    default: standard
    choices:
      standard: {apiVersion: aws.example.com/v1, kind: RDSClass, name: t3, namespace: platform}
      premium: {apiVersion: aws.example.com/v1, kind: AuroraClass, name: multi-az, namespace: platform}
