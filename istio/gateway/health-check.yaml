# weir render health-check --namespace istio-system
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: weir.weir-system.svc.cluster.local-7070-health-check
  namespace: istio-system
spec:
  configPatches:
  - applyTo: CLUSTER
    match:
      context: ANY
      proxy:
        metadata:
          NAMESPACE: istio-system
      cluster:
        name: outbound|7070||weir.weir-system.svc.cluster.local
    patch:
      operation: MERGE
      value:
        health_checks:
        - interval: 0.2s
          no_traffic_interval: 0.2s
          timeout: 0.3s
          unhealthy_threshold: 1
          healthy_threshold: 1
          http_health_check:
            host: weir
            path: /healthz?stores
            codec_client_type: HTTP2
        common_lb_config:
          healthy_panic_threshold:
            value: 1
        ignore_health_on_host_removal: true
