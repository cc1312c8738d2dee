# An Envoy configuration as a team might have written it, with no thought of Weir.
# The test puts its own addresses, keys and certificates in place of the words in capitals.
admin:
  address: { socket_address: ADMIN }
static_resources:
  listeners:
    - name: public
      address: { socket_address: PUBLIC }
      per_connection_buffer_limit_bytes: 32768
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config: &manager
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: public
                stream_idle_timeout: 0s
                http2_protocol_options: { initial_stream_window_size: 65536 }
                route_config:
                  virtual_hosts:
                    - name: shop
                      domains: ["*"]
                      routes:
                        - match: { prefix: /orders }
                          route: { cluster: shop, prefix_rewrite: /public/orders }
                          request_headers_to_add:
                            - { header: { key: x-zip, value: "007" }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
                            - { header: { key: x-beta, value: "on" } }
                            - { header: { key: x-version, value: 1.10 } }
                        - match: { prefix: / }
                          route: { cluster: shop, timeout: 3s, request_mirror_policies: [{ cluster: shop }] }
                http_filters:
                  - name: envoy.filters.http.jwt_authn
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
                      providers:
                        ownLogin: { issuer: "https://issuer.example", local_jwks: { inline_string: KEYS } }
                      rules:
                        - match: { prefix: / }
                          requires: { requires_any: { requirements: [{ provider_name: ownLogin }, { allow_missing: {} }] } }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
    - address: { socketAddress: PARTNERS }
      filterChains:
        transport_socket: TLS
        filters:
          - name: envoy.filters.network.http_connection_manager
            typedConfig:
              <<: *manager
              stat_prefix: partners
              route_config:
                virtual_hosts:
                  - name: partners
                    domains: ["*"]
                    routes:
                      - match: { prefix: / }
                        route: { cluster: shop, prefix_rewrite: /partners/ }
                        request_headers_to_add:
                          - { header: { key: x-origin, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%" }, append_action: OVERWRITE_IF_EXISTS_OR_ADD }
    - name: devices
      address: { socket_address: DEVICES }
      filter_chains:
        - filters:
            - name: envoy.filters.network.tcp_proxy
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
                stat_prefix: devices
                cluster: broker
  clusters:
    - name: shop
      load_assignment:
        cluster_name: shop
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { socket_address: SHOP } } }] }]
    - name: broker
      load_assignment:
        cluster_name: broker
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { socket_address: BROKER } } }] }]
