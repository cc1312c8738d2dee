apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: weir
spec:
  selector:
    matchLabels: { app: weir }
  mtls: { mode: STRICT }
---
# Only guarded proxies get in, and only to what they call. Message consumers and admin
# calls, under /v1/namespaces/, need a rule of their own.
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: weir
spec:
  selector:
    matchLabels: { app: weir }
  action: ALLOW
  rules:
    - from:
        - source:
            namespaces: [shop, istio-system]
      to:
        - operation:
            methods: [POST]
            paths: [/v1/batch/*, /weir.v1.Replay/Mirror]
        - operation:
            methods: [GET]
            paths: [/healthz]
