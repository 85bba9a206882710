apiVersion: v2
name: vwproxy
description: A virtual workspace proxy for kcp, as a gateway
version: 0.1.0
appVersion: "0.1.0"
