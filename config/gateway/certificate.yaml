# A CA of its own, so that clients' kubeconfigs outlive each serving certificate.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: vwproxy-self-signed
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: vwproxy-ca
spec:
  isCA: true
  commonName: vwproxy CA
  duration: 87600h
  secretName: vwproxy-ca
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: vwproxy-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: vwproxy-ca
spec:
  ca: {secretName: vwproxy-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: vwproxy
spec:
  # Add the names under which clients outside the cluster reach it.
  dnsNames: [vwproxy.vwproxy.svc, vwproxy.vwproxy.svc.cluster.local, localhost]
  secretName: vwproxy-tls
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  usages: [server auth, digital signature]
  issuerRef: {name: vwproxy-ca}
