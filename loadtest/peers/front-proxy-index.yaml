# The mapping of the front-proxy scenario. As under kcp-operator, the /clusters/ entry makes a proxy look each workspace up.
- path: /clusters/
  backend: https://127.0.0.1:@ORIGIN@
  backend_server_ca: ca.crt
  proxy_client_cert: tls.crt
  proxy_client_key: tls.key
