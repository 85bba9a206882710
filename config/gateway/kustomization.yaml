# vwproxy as a gateway. docs/deployment.md has an overlay, and the Secret that you have to make.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: vwproxy
labels:
  - pairs: {app.kubernetes.io/name: vwproxy}
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - network-policy.yaml
  - certificate.yaml
  - service-monitor.yaml
configMapGenerator:
  - name: vwproxy
    files: [config.yaml]
    # With a hash in its name, each change would replace the pods and drop their watches.
    options: {disableNameSuffixHash: true}
