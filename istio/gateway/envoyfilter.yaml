# weir render istio istio/gateway/weir.json --module oci://registry.example.com/weir-module:0.1.0 --namespace istio-system --selector istio=ingressgateway --gateway --port 8080
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: weir-edge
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
        name: weir-edge
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: weir-edge
            allow_on_headers_stop_iteration: true
            failure_policy: FAIL_RELOAD
            vm_config:
              vm_id: weir-edge
              runtime: envoy.wasm.runtime.v8
              code:
                remote:
                  http_uri:
                    uri: oci://registry.example.com/weir-module:0.1.0
                    cluster: _
                    timeout: 30s
              environment_variables:
                host_env_keys:
                - WEIR_TOKEN
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              value: |
                {
                  "namespace": "edge",
                  "service": {
                    "cluster": "outbound|7070||weir.weir-system.svc.cluster.local"
                  },
                  "tags": {
                    "user": {
                      "jwt": "sub"
                    }
                  },
                  "limits": [
                    {
                      "name": "user",
                      "match": {
                        "path": "/v1/**"
                      },
                      "per": [
                        "user"
                      ],
                      "window": {
                        "max": 5,
                        "period": "1m"
                      },
                      "on_missing": "refuse"
                    }
                  ],
                  "idempotency": [
                    {
                      "name": "orders",
                      "match": {
                        "methods": [
                          "POST",
                          "PATCH"
                        ],
                        "path": "/orders/**"
                      },
                      "caller": [
                        "user"
                      ],
                      "detach": {
                        "cluster": "weir-edge-detached"
                      }
                    },
                    {
                      "name": "grpc-orders",
                      "match": {
                        "path": "/shop.Orders/Create"
                      },
                      "caller": [
                        "user"
                      ]
                    }
                  ],
                  "grpc_replay": true
                }
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener:
        portNumber: 8080
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
            subFilter:
              name: envoy.filters.http.router
    patch:
      operation: INSERT_BEFORE
      value:
        name: weir-edge
        config_discovery:
          config_source:
            ads: {}
            initial_fetch_timeout: 0s
          type_urls:
          - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          - type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
  - applyTo: LISTENER
    match:
      context: GATEWAY
    patch:
      operation: ADD
      value:
        name: weir-edge-detached
        internal_listener: {}
        filter_chains:
        - filters:
          - name: envoy.filters.network.http_connection_manager
            typed_config:
              "@type": >-
                type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
              stat_prefix: weir_detached
              generate_request_id: false
              forward_client_cert_details: ALWAYS_FORWARD_ONLY
              server_header_transformation: PASS_THROUGH
              common_http_protocol_options:
                max_headers_count: 1000
              max_request_headers_kb: 96
              stream_idle_timeout: 0s
              rds:
                route_config_name: http.8080
                config_source:
                  ads: {}
                  initial_fetch_timeout: 0s
                  resource_api_version: V3
              http_filters:
              - name: envoy.filters.http.header_mutation
                typed_config:
                  "@type": >-
                    type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                  mutations:
                    request_mutations:
                    - remove: x-envoy-internal
                    - remove: x-envoy-original-dst-host
                    - remove: x-envoy-expected-rq-timeout-ms
                    - append:
                        header:
                          key: x-envoy-max-retries
                          value: "0"
                        append_action: OVERWRITE_IF_EXISTS_OR_ADD
                    response_mutations:
                    - append:
                        header:
                          key: x-weir-outcome
                          value: "%UPSTREAM_REQUEST_ATTEMPT_COUNT% %RESPONSE_CODE_DETAILS%"
                        append_action: OVERWRITE_IF_EXISTS_OR_ADD
              - name: envoy.filters.http.router
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  - applyTo: CLUSTER
    match:
      context: GATEWAY
    patch:
      operation: ADD
      value:
        name: weir-edge-detached
        connect_timeout: 1s
        circuit_breakers:
          thresholds:
          - max_connections: 65536
            max_pending_requests: 65536
            max_requests: 65536
        load_assignment:
          cluster_name: weir-edge-detached
          endpoints:
          - lb_endpoints:
            - endpoint:
                address:
                  envoy_internal_address:
                    server_listener_name: weir-edge-detached
  - applyTo: HTTP_ROUTE
    match:
      context: GATEWAY
      routeConfiguration:
        name: http.8080
    patch:
      operation: INSERT_FIRST
      value:
        name: weir-grpc-replay
        match:
          path: /weir.v1.Replay/Mirror
        route:
          cluster: outbound|7070||weir.weir-system.svc.cluster.local
