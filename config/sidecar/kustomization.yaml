# A Deployment with the sidecar. For one of your own, use the component alone.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [app.yaml]
components: [inject]
configMapGenerator:
  - name: vwproxy-sidecar
    files: [config.yaml]
    # With a hash in its name, each change would replace the pods.
    options: {disableNameSuffixHash: true}
