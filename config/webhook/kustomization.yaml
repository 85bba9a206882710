# The admission webhook's port, beside ../gateway. docs/deployment.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: vwproxy
labels:
  - pairs: {app.kubernetes.io/name: vwproxy}
resources: [webhook.yaml]
