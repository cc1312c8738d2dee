apiVersion: v1
kind: Service
metadata:
  name: weir
spec:
  selector: { app: weir }
  ports:
    # Istio takes the protocol from the name. A gRPC replay ends in trailers, so it needs HTTP/2.
    - { name: http2, port: 7070, targetPort: http2 }
