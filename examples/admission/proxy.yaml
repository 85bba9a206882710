# yaml-language-server: $schema=../../config/schema.json
apiVersion: vwproxy/v1
kind: ProxyConfig
upstream:
  kubeconfig: vwproxy.kubeconfig
admission:
  presets: [kube-bind, cached-resources]
  rules:
    - name: small-databases
      match: {group: db.example.com, resources: [databases]}
      validations:
        - {expression: "object.spec.cores <= 8", message: "at most 8 cores"}
        - {expression: "oldObject == null || object.spec.cores >= oldObject.spec.cores", message: "cores cannot shrink"}
    - name: owners
      match: {group: db.example.com, resources: [databases], operations: [CREATE]}
      action: warn
      validations:
        - expression: "object.metadata.?labels.?owner.hasValue()"
          messageExpression: "'databases in ' + workspace.path + ' should name their owner'"
  webhook: {address: "127.0.0.1:9443"}
