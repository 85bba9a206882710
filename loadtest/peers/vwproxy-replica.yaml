# The driver fills in the word between @ signs.
replicas:
  - name: widgets
    group: example.io
    resource: widgets
    source: {workspace: "root:provider"}
    consumers: {paths: ["root:*"]}
    # @KEYS@
