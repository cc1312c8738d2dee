groups:
  - name: weir
    rules:
      - alert: WeirLimitsInFallback
        expr: sum by (rule) (rate(weir_filter_limit_total{outcome="fallback"}[1m])) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The limit {{ $labels.rule }} is not shared, because the service or Redis does not answer.

      - alert: WeirKeyedRequestsRefused
        expr: sum by (rule) (rate(weir_filter_idempotency_total{outcome=~"unavailable|overloaded"}[1m])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Keyed requests under {{ $labels.rule }} get 503, because no key can be claimed.

      - alert: WeirUnknownOutcomes
        expr: sum by (rule) (increase(weir_filter_idempotency_total{outcome=~"lost|outcome_unknown"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Nobody knows whether some requests under {{ $labels.rule }} ran. See `weir key list`.

      # The share of absent ids that reached the application, once there are enough to tell.
      - alert: WeirFalsePositives
        expr: |
          sum by (rule) (rate(weir_filter_lookup_total{outcome="false_positive"}[10m]))
            / (sum by (rule) (rate(weir_filter_lookup_total{outcome=~"false_positive|absent|remembered_missing|would_refuse"}[10m])) > 1)
            > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of absent ids pass {{ $labels.rule }}. After many deletes, run `weir bloom rebuild`.

      - alert: WeirWronglyAbsent
        expr: sum by (rule) (increase(weir_filter_lookup_total{outcome="wrongly_absent"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: The application found ids that {{ $labels.rule }} would refuse. Do not enforce it yet.

      - alert: WeirFeedStale
        expr: max by (bloom) (weir_feed_lag_seconds) > 30
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A replica cannot read the feed of {{ $labels.bloom }}, so it lets every id pass.

      - alert: WeirBloomNotReady
        expr: min by (bloom) (weir_bloom_ready) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The bloom {{ $labels.bloom }} refuses nothing. `weir bloom status` says why.

      - alert: WeirStoreFailing
        expr: sum by (kind) (rate(weir_store_failures_total[1m])) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A store fails {{ $labels.kind }}. The service's log has the error.
