# kcp-front-proxy's mapping. With no /clusters/ entry it looks no workspace up, which is its cheapest path.
- path: /
  backend: https://127.0.0.1:@ORIGIN@
  backend_server_ca: ca.crt
  proxy_client_cert: tls.crt
  proxy_client_key: tls.key
