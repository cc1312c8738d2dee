# The service, and the filter in the sidecars of the demo shop. For an ingress gateway, add
# `gateway` or `gateway-addresses`.
resources:
  - service
  - sidecar
