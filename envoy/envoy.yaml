# weir render envoy envoy/weir.json
admin:
  address:
    socket_address:
      address: "127.0.0.1"
      port_value: 9901
bootstrap_extensions:
- name: envoy.bootstrap.internal_listener
  typed_config:
    "@type": >-
      type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener
static_resources:
  listeners:
  - name: ingress
    address:
      socket_address:
        address: "127.0.0.1"
        port_value: 8080
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": >-
            type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: ingress
          use_remote_address: true
          upgrade_configs:
          - upgrade_type: websocket
          route_config:
            virtual_hosts:
            - name: all
              domains:
              - "*"
              routes:
              - name: application
                match:
                  prefix: /
                route:
                  cluster: application
          http_filters:
          - name: weir
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: weir
                allow_on_headers_stop_iteration: true
                failure_policy: FAIL_RELOAD
                vm_config:
                  vm_id: weir
                  runtime: envoy.wasm.runtime.v8
                  code:
                    local:
                      filename: dist/weir.wasm
                  environment_variables:
                    host_env_keys:
                    - WEIR_TOKEN
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: |
                    {
                      "namespace": "shop",
                      "service": { "cluster": "weir", "timeout": "250ms" },

                      "tags": {
                        "user": { "header": "x-user" },
                        "device": { "header": "x-device" }
                      },

                      "limit_headers": "ietf",
                      "limits": [
                        {
                          "name": "device",
                          "match": { "path": "/v1/**" },
                          "per": ["device"],
                          "window": { "max": 5, "period": "10s" }
                        },
                        { "name": "global", "cell": { "rate": 10000, "period": "1s", "capacity": 1000 } }
                      ],

                      "idempotency": [
                        {
                          "name": "orders",
                          "match": { "methods": ["POST", "PATCH"], "path": "/orders/**" },
                          "caller": ["user"],
                          "detach": { "cluster": "weir-detached" }
                        }
                      ],

                      "lookups": [
                        {
                          "name": "items",
                          "match": { "path": "/items/{id}" },
                          "id": "integer",
                          "bloom": "items",
                          "cache_missing": "3m",
                          "cache": { "ttl": "10m", "meta": ["/title", "/price"] }
                        }
                      ]
                    }
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  - name: weir-detached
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
          route_config:
            virtual_hosts:
            - name: all
              domains:
              - "*"
              routes:
              - name: application
                match:
                  prefix: /
                route:
                  cluster: application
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
  clusters:
  - name: application
    connect_timeout: 1s
    circuit_breakers:
      thresholds:
      - max_connections: 65536
        max_pending_requests: 65536
        max_requests: 65536
    load_assignment:
      cluster_name: application
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: "127.0.0.1"
                port_value: 8000
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        use_downstream_protocol_config:
          http_protocol_options: {}
          http2_protocol_options: {}
  - name: weir
    connect_timeout: 1s
    circuit_breakers:
      thresholds:
      - max_connections: 65536
        max_pending_requests: 65536
        max_requests: 65536
    load_assignment:
      cluster_name: weir
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: "127.0.0.1"
                port_value: 7070
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        use_downstream_protocol_config:
          http_protocol_options: {}
          http2_protocol_options: {}
  - name: weir-detached
    connect_timeout: 1s
    circuit_breakers:
      thresholds:
      - max_connections: 65536
        max_pending_requests: 65536
        max_requests: 65536
    load_assignment:
      cluster_name: weir-detached
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              envoy_internal_address:
                server_listener_name: weir-detached
