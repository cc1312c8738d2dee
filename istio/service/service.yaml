apiVersion: v1
kind: Service
metadata:
  name: weir
spec:
  selector: { app: weir }
  ports:
    # Istio takes the protocol from the name. A gRPC replay ends in trailers, so it needs HTTP/2.
    - { name: http2, port: 7070, targetPort: http2 }
---
# The service closes an idle connection after 120 s, so the proxies close theirs first.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: weir
spec:
  host: weir.weir-system.svc.cluster.local
  trafficPolicy:
    connectionPool:
      http: { idleTimeout: 60s }
