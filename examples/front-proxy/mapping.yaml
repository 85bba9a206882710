# kcp-front-proxy's mapping file. This entry sends each request to its workspace's shard, so it needs no backend.
- path: /clusters/
  backend_server_ca: kcp/apiserver.crt
  proxy_client_cert: front.crt
  proxy_client_key: front.key
