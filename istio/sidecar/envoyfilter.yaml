# weir render istio istio/sidecar/weir.json --module oci://registry.example.com/weir-module:0.2.0 --namespace shop --selector app=shop
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: weir-shop
  namespace: shop
spec:
  workloadSelector:
    labels:
      app: shop
  configPatches:
  - applyTo: EXTENSION_CONFIG
    match:
      context: SIDECAR_INBOUND
    patch:
      operation: ADD
      value:
        name: weir-shop
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: weir-shop
            allow_on_headers_stop_iteration: true
            failure_policy: FAIL_RELOAD
            vm_config:
              vm_id: weir-shop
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
                  WEIR_DETACH: application
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              value: |
                {
                  "namespace": "shop",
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
                        "cluster": "weir-shop-detached",
                        "timeout": "1m"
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
                  "grpc_replay": true,
                  "lookups": [
                    {
                      "name": "items",
                      "match": {
                        "path": "/items/{id}"
                      },
                      "id": "integer",
                      "bloom": "items"
                    }
                  ]
                }
  - applyTo: HTTP_FILTER
    match:
      context: SIDECAR_INBOUND
      listener:
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
            subFilter:
              name: envoy.filters.http.router
    patch:
      operation: INSERT_BEFORE
      value:
        name: weir-shop
        config_discovery:
          config_source:
            ads: {}
            initial_fetch_timeout: 0s
          type_urls:
          - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          - type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
  - applyTo: NETWORK_FILTER
    match:
      context: SIDECAR_INBOUND
      listener:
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
  - applyTo: CLUSTER
    match:
      context: SIDECAR_INBOUND
    patch:
      operation: ADD
      value:
        name: weir-shop-detached
        type: ORIGINAL_DST
        lb_policy: CLUSTER_PROVIDED
        original_dst_lb_config:
          use_http_header: true
        connect_timeout: 1s
        circuit_breakers:
          thresholds:
          - max_connections: 65536
            max_pending_requests: 65536
            max_requests: 65536
        upstream_bind_config:
          source_address:
            address: "127.0.0.6"
            port_value: 0
          extra_source_addresses:
          - address:
              address: "::6"
              port_value: 0
        typed_extension_protocol_options:
          envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
            explicit_http_config:
              http_protocol_options: {}
            common_http_protocol_options:
              idle_timeout: 1s
            http_filters:
            - name: weir-headers
              typed_config:
                "@type": >-
                  type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                mutations:
                  request_mutations:
                  - remove: x-envoy-internal
                  - remove: x-envoy-original-dst-host
                  - remove: x-envoy-expected-rq-timeout-ms
                  response_mutations:
                  - append:
                      header:
                        key: x-weir-outcome
                        value: 1 via_upstream
                      append_action: OVERWRITE_IF_EXISTS_OR_ADD
            - name: envoy.filters.http.upstream_codec
              typed_config:
                "@type": >-
                  type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec
  - applyTo: HTTP_ROUTE
    match:
      context: SIDECAR_INBOUND
    patch:
      operation: INSERT_FIRST
      value:
        name: weir-grpc-replay
        match:
          path: /weir.v1.Replay/Mirror
        route:
          cluster: outbound|7070||weir.weir-system.svc.cluster.local
