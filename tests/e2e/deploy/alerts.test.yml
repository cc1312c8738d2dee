# For `promtool test rules`. Each alert has a series that must fire it and one that must not.
rule_files: [../../../envoy/monitoring/alerts.yml]

tests:
  - name: a lasting outage fires, and a blip does not
    interval: 15s
    input_series:
      - { series: 'weir_filter_limit_total{rule="lasting", outcome="fallback"}', values: 0+5x20 }
      - { series: 'weir_filter_limit_total{rule="blip", outcome="fallback"}', values: 0x17 9x3 }
      - { series: 'weir_filter_limit_total{rule="busy", outcome="refused"}', values: 0+5x20 }
      - { series: 'weir_filter_idempotency_total{rule="lasting", outcome="unavailable"}', values: 0+5x20 }
      - { series: 'weir_filter_idempotency_total{rule="blip", outcome="unavailable"}', values: 0x17 9x3 }
      - { series: 'weir_store_failures_total{kind="claims"}', values: 0+5x20 }
      - { series: 'weir_store_failures_total{kind="limits"}', values: 0x17 9x3 }
    promql_expr_test:
      - expr: &firing count by (alertname, rule, kind, bloom) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="WeirLimitsInFallback", rule="lasting"}', value: 1 }
          - { labels: '{alertname="WeirKeyedRequestsRefused", rule="lasting"}', value: 1 }
          - { labels: '{alertname="WeirStoreFailing", kind="claims"}', value: 1 }

  - name: one unknown outcome or wrong verdict fires, for ten minutes
    interval: 1m
    input_series:
      - { series: 'weir_filter_idempotency_total{rule="orders", outcome="outcome_unknown"}', values: 0 0 1x20 }
      - { series: 'weir_filter_idempotency_total{rule="events", outcome="outcome_unknown"}', values: 0x22 }
      - { series: 'weir_filter_lookup_total{rule="trial", outcome="wrongly_absent"}', values: 0 0 1x20 }
      - { series: 'weir_filter_lookup_total{rule="sound", outcome="would_refuse"}', values: 0+1x22 }
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="WeirUnknownOutcomes", rule="orders"}', value: 1 }
          - { labels: '{alertname="WeirWronglyAbsent", rule="trial"}', value: 1 }
      - { expr: *firing, eval_time: 20m, exp_samples: [] }

  - name: false positives fire by their share, and not on a trickle
    interval: 1m
    input_series:
      - { series: 'weir_filter_lookup_total{rule="leaky", outcome="false_positive"}', values: 0+100x30 }
      - { series: 'weir_filter_lookup_total{rule="leaky", outcome="absent"}', values: 0+900x30 }
      - { series: 'weir_filter_lookup_total{rule="sound", outcome="false_positive"}', values: 0+10x30 }
      - { series: 'weir_filter_lookup_total{rule="sound", outcome="absent"}', values: 0+990x30 }
      - { series: 'weir_filter_lookup_total{rule="quiet", outcome="false_positive"}', values: 0+2x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="WeirFalsePositives", rule="leaky"}', value: 1 }

  - name: one stale replica fires, and a rebuild does not
    interval: 1m
    input_series:
      - { series: 'weir_feed_lag_seconds{bloom="items", instance="a"}', values: 0+60x15 }
      - { series: 'weir_feed_lag_seconds{bloom="items", instance="b"}', values: 0x15 }
      - { series: 'weir_feed_lag_seconds{bloom="users", instance="a"}', values: 1x15 }
      - { series: 'weir_bloom_ready{bloom="items", instance="a"}', values: 0x15 }
      - { series: 'weir_bloom_ready{bloom="items", instance="b"}', values: 1x15 }
      - { series: 'weir_bloom_ready{bloom="users", instance="a"}', values: 1x11 0x4 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="WeirFeedStale", bloom="items"}', value: 1 }
          - { labels: '{alertname="WeirBloomNotReady", bloom="items"}', value: 1 }
