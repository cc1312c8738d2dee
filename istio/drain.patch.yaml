# Lets a guarded proxy finish its keyed requests, and store their answers, before it exits:
#   kubectl -n shop patch deployment shop --patch-file istio/drain.patch.yaml
# It suits a gateway too. It replaces the annotation, so add whatever your pods have there.
spec:
  template:
    metadata:
      annotations:
        # Over the longest `detach.timeout`, which is 1m in these examples; Istio's default is 5 s.
        # EXIT_ON_ZERO_ACTIVE_CONNECTIONS would end the wait too early, because a detached request
        # outlives its client's connection.
        proxy.istio.io/config: |
          terminationDrainDuration: 70s
          proxyMetadata:
            EXIT_ON_ZERO_ACTIVE_CONNECTIONS: "false"
    spec:
      # A native sidecar is told to stop only after the application, which may take 70 s too.
      terminationGracePeriodSeconds: 150
