global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: weir
    static_configs:
      - targets: ["weir:7070"]

  - job_name: envoy
    metrics_path: /stats/prometheus
    static_configs:
      - targets: ["envoy:9901"]
    # A Wasm filter's counters have no labels. These rules turn weir_limit__device__refused into
    # weir_filter_limit_total{rule="device", outcome="refused"}.
    metric_relabel_configs:
      - source_labels: [__name__]
        regex: &counter weir_([a-z]+)__(.+)__([a-z][a-z_]*)
        target_label: rule
        replacement: $2
      - source_labels: [__name__]
        regex: *counter
        target_label: outcome
        replacement: $3
      - source_labels: [__name__]
        regex: *counter
        target_label: __name__
        replacement: weir_filter_${1}_total
