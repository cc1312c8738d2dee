# weir render istio istio/gateway/weir.json --module oci://registry.example.com/weir-module:0.2.0 --namespace istio-system --selector istio=ingressgateway --gateway --port 8080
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
                        "cluster": "weir-edge-detached",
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
          http2_protocol_options:
            initial_stream_window_size: 1048576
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
              original_ip_detection_extensions:
              - name: weir-address
                typed_config:
                  "@type": >-
                    type.googleapis.com/envoy.extensions.http.original_ip_detection.custom_header.v3.CustomHeaderConfig
                  header_name: x-weir-address
                  allow_extension_to_set_address_as_trusted: true
              internal_address_config:
                cidr_ranges:
                - address_prefix: "0.0.0.0"
                  prefix_len: 0
                - address_prefix: "::"
                  prefix_len: 0
              generate_request_id: false
              forward_client_cert_details: ALWAYS_FORWARD_ONLY
              server_header_transformation: PASS_THROUGH
              common_http_protocol_options:
                max_headers_count: 1000
              max_request_headers_kb: 96
              stream_idle_timeout: 0s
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
                    - append:
                        header:
                          key: x-envoy-max-retries
                          value: "0"
                        append_action: OVERWRITE_IF_EXISTS_OR_ADD
                    - append:
                        header:
                          key: x-weir-connection
                          value: "%CONNECTION_ID%"
                        append_action: OVERWRITE_IF_EXISTS_OR_ADD
                    - remove: x-weir-address
                    response_mutations:
                    - append:
                        header:
                          key: x-weir-outcome
                          value: "%UPSTREAM_REQUEST_ATTEMPT_COUNT% %RESPONSE_CODE_DETAILS% %DYNAMIC_METADATA(weir:redirected)%"
                        append_action: OVERWRITE_IF_EXISTS_OR_ADD
              - name: weir-restore
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                  default_source_code:
                    inline_string: |
                      -- Gives a detached request back the headers and metadata that it had in the first listener.
                      local function parse(word, next_word)
                        local kind, rest = word:sub(1, 1), word:sub(2)
                        if kind == 's' then
                          return (rest:gsub('%%(%x%x)', function(hex) return string.char(tonumber(hex, 16)) end))
                        elseif kind == 'n' then
                          return tonumber(rest)
                        elseif kind == 't' or kind == 'f' then
                          return kind == 't'
                        end
                        local all = {}
                        for item in next_word do
                          if item == ']' or item == '}' then return all end
                          local value = parse(item, next_word)
                          if kind == '[' then all[#all + 1] = value else all[value] = parse(next_word(), next_word) end
                        end
                      end

                      -- An internal redirect comes through here again, on the same connection and without the header.
                      -- It would skip the first listener's filters, so it is followed only if none of them left metadata,
                      -- as those that authorise do. That is kept for each connection, in two generations of bounded size.
                      local recent, older, count = {}, {}, 0
                      local function remember(connection, may_redirect)
                        if count == 65536 then recent, older, count = {}, recent, 0 end
                        if recent[connection] == nil then count = count + 1 end
                        recent[connection] = may_redirect
                      end

                      local function restore(handle)
                        local headers, metadata = handle:headers(), handle:streamInfo():dynamicMetadata()
                        local connection, carried = headers:get('x-weir-connection'), headers:get('x-weir-carried')
                        -- Changing a header also makes Envoy choose the route again, then with the metadata.
                        headers:remove('x-weir-connection')
                        headers:remove('x-weir-carried')
                        if not carried then
                          metadata:set('weir', 'redirected', 'redirected')
                          local may_redirect = recent[connection] or recent[connection] == nil and older[connection]
                          return assert(may_redirect, 'its internal redirect would skip the filters before Weir')
                        end

                        local next_word = carried:gmatch('[^ ]+')
                        local held_back = parse(next_word(), next_word)
                        local namespaces = parse(next_word(), next_word)
                        local max_answer = next_word()
                        if max_answer then metadata:set('weir', 'max_answer', parse(max_answer)) end
                        remember(connection, next(namespaces) == nil)
                        for i = 1, #held_back, 2 do headers:remove(held_back[i]) end
                        for i = 1, #held_back, 2 do headers:add(held_back[i], held_back[i + 1]) end
                        for namespace, fields in pairs(namespaces) do
                          for key, value in pairs(fields) do metadata:set(namespace, key, value) end
                        end
                      end

                      function envoy_on_request(handle)
                        -- Envoy would pass the request on after an error. The filter routes one that never left here.
                        local restored, reason = pcall(restore, handle)
                        if not restored then
                          handle:logErr('weir: cannot restore a detached request: ' .. tostring(reason))
                          handle:respond({ [':status'] = '503' }, 'cannot restore')
                        end
                      end

                      -- Envoy buffers each detached answer whole, so only a few that are too large to be stored may be on
                      -- their way at once. Any other is cut off, and ends in a mark by which the filter knows that.
                      local BUDGET, LARGEST, CUT_OFF = 128 * 2 ^ 20, 32 * 2 ^ 20, '\0weir: this answer was cut off\0'
                      local on_their_way = {}

                      -- A stream that is reset never gives its room back, so room also expires.
                      local function reserve(bytes)
                        local used, now = bytes, os.time()
                        for room in pairs(on_their_way) do
                          if room.expires < now then on_their_way[room] = nil else used = used + room.bytes end
                        end
                        if used > BUDGET then return end
                        local room = { bytes = bytes, expires = now + 300 }
                        on_their_way[room] = true
                        return room
                      end

                      function envoy_on_response(handle)
                        local length = tonumber(handle:headers():get('content-length'))
                        if length and length <= 2 ^ 20 then return end
                        local own = handle:streamInfo():dynamicMetadata():get('weir')
                        local free = math.max(2 ^ 20, own and own.max_answer or 0)
                        if length and length <= free then return end

                        handle:headers():remove('content-length')
                        local room, is_cut
                        for chunk in handle:bodyChunks() do
                          free = free - chunk:length()
                          if is_cut then
                            chunk:setBytes('')
                          elseif free < 0 and not room then
                            room = reserve(length or LARGEST)
                            is_cut = not room
                            if is_cut then chunk:setBytes(CUT_OFF) end
                          end
                        end
                        if room then on_their_way[room] = nil end
                      end
              - name: envoy.filters.http.router
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              rds:
                route_config_name: http.8080
                config_source:
                  ads: {}
                  initial_fetch_timeout: 0s
                  resource_api_version: V3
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
        typed_extension_protocol_options:
          envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
            explicit_http_config:
              http_protocol_options: {}
            common_http_protocol_options:
              idle_timeout: 60s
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
  - applyTo: LISTENER
    match:
      context: GATEWAY
      listener:
        portNumber: 8080
    patch:
      operation: MERGE
      value:
        per_connection_buffer_limit_bytes: 1048576
