# weir render istio istio/gateway-addresses/weir.json --module oci://registry.example.com/weir-module:0.2.0 --namespace istio-system --selector istio=ingressgateway --gateway --port 8080 --before-authn --name weir-addresses
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: weir-addresses
  namespace: istio-system
  annotations:
    envoyfilter.istio.io/referenced-services: weir.weir-system.svc.cluster.local
spec:
  workloadSelector:
    labels:
      istio: ingressgateway
  configPatches:
  - applyTo: EXTENSION_CONFIG
    match:
      context: GATEWAY
    patch:
      operation: ADD
      value:
        name: weir-addresses
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: weir-addresses
            allow_on_headers_stop_iteration: true
            failure_policy: FAIL_RELOAD
            vm_config:
              vm_id: weir-addresses
              runtime: envoy.wasm.runtime.v8
              code:
                remote:
                  http_uri:
                    uri: oci://registry.example.com/weir-module:0.2.0
                    cluster: _
                    timeout: 30s
              environment_variables:
                host_env_keys:
                - WEIR_TOKEN
                key_values:
                  WEIR_DETACH: listener
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              value: |
                {
                  "namespace": "edge",
                  "service": {
                    "cluster": "outbound|7070||weir.weir-system.svc.cluster.local"
                  },
                  "limits": [
                    {
                      "name": "address",
                      "per": [
                        "address"
                      ],
                      "cell": {
                        "rate": 600,
                        "period": "1m",
                        "capacity": 100
                      }
                    }
                  ]
                }
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener:
        portNumber: 8080
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
    patch:
      operation: INSERT_FIRST
      value:
        name: weir-addresses
        config_discovery:
          config_source:
            ads: {}
            initial_fetch_timeout: 0s
          type_urls:
          - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          - type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
  - applyTo: NETWORK_FILTER
    match:
      context: GATEWAY
      listener:
        portNumber: 8080
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
    patch:
      operation: MERGE
      value:
        name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": >-
            type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stream_idle_timeout: 3600s
