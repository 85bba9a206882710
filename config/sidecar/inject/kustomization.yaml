# Adds vwproxy to each Deployment and StatefulSet with the label vwproxy/sidecar=true,
# and points KUBECONFIG at it in their containers. Its config is config.yaml in the ConfigMap vwproxy-sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  # Only for the replacements below. It is not applied.
  - name: vwproxy-sidecar-paths
    literals: [folder=/var/run/vwproxy, kubeconfig=/var/run/vwproxy/kubeconfig]
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
patches:
  - path: sidecar.yaml
    target: {kind: Deployment|StatefulSet, labelSelector: vwproxy/sidecar=true}
replacements:
  - source: {name: vwproxy-sidecar-paths, fieldPath: data.kubeconfig}
    targets:
      - select: {group: apps, labelSelector: vwproxy/sidecar=true}
        fieldPaths: ["spec.template.spec.containers.*.env.[name=KUBECONFIG].value"]
        options: {create: true}
  - source: {name: vwproxy-sidecar-paths, fieldPath: data.folder}
    targets:
      - select: {group: apps, labelSelector: vwproxy/sidecar=true}
        fieldPaths: ["spec.template.spec.containers.*.volumeMounts.[name=vwproxy-state].mountPath"]
        options: {create: true}
