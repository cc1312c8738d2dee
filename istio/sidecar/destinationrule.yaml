# Istio keeps an idle connection for an hour, and gunicorn for 2 s. A keyed request that meets the
# application's close has an unknown outcome, so the proxies must close first.
# If the application has a DestinationRule already, put this setting there.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: shop
  namespace: shop
spec:
  host: shop.shop.svc.cluster.local
  trafficPolicy:
    connectionPool:
      http: { idleTimeout: 1s }
