#!/usr/bin/env bash
# Starts docker-compose.yml, runs the README's examples against it, and asks Prometheus every
# query of the dashboard. It uses ports and a project name of its own, and leaves nothing running.
set -euo pipefail
cd "$(dirname "$0")/../../../envoy"
export COMPOSE_PROJECT_NAME=weir-smoke PORT=18080 MQTT_PORT=11883 ADMIN_PORT=19901 PROMETHEUS_PORT=19090

if docker compose version &>/dev/null; then compose=(docker compose); else compose=(docker-compose); fi
compose+=(--profile monitoring)
trap '(($? == 0)) || "${compose[@]}" logs --tail 20; "${compose[@]}" down --volumes' EXIT

eventually() {
  for _ in {1..60}; do "$@" && return || sleep 1; done
  echo "gave up on: $*" >&2
  return 1
}

expect() {
  [[ $2 == "$3" ]] || { printf '%s: expected "%s", found "%s"\n' "$@" >&2; return 1; }
}

"${compose[@]}" up --build --detach envoy prometheus
refuses_absent_items() { [[ $(curl -s "127.0.0.1:$PORT/items/0") == *urn:weir:not_found* ]]; }
eventually refuses_absent_items

lines=$(awk -v RS='```' '/curl / { sub(/^sh/, ""); print; exit }' ../README.md)
said=$(bash -e <<<"${lines//:8080/:$PORT}" 2>/dev/null)
echo "$said"
statuses=$(grep -oP '(HTTP/1.1 \K\d+| \K\d{3}$)' <<<"$said" | xargs)
expect statuses "201 201 202 202 202 202 202 429 429 404 200" "$statuses"
expect replays 1 "$(grep -ci '^idempotent-replayed: true' <<<"$said")"
expect "the meta view" '{"price":107,"title":"Item 7"}' "$(tail -n 1 <<<"$said")"

publish=$(grep '^mosquitto_pub ' ../README.md)
said=$(PATH=$PWD/../.tools/bin:$PATH bash <<<"${publish/1883/$MQTT_PORT}" 2>&1)
expect "refused publishes" 2 "$(grep -c 'Quota exceeded' <<<"$said")"

"${compose[@]}" exec -T weir weir doctor --envoy envoy:9901

sed 's/"window": {[^}]*}/"cell": { "rate": 1, "period": "1h" }/' weir.json |
  "${compose[@]}" exec -T weir weir apply - --to /etc/weir/envoy.yaml
has_new_policy() { [[ $(curl -si -X POST "127.0.0.1:$PORT/v1/readings" -H "X-Device: $RANDOM") == *'"device";q=1;'* ]]; }
eventually has_new_policy
module=$("${compose[@]}" exec -T envoy cp /etc/envoy/weir.wasm /dev/stdout | grep -ac proxy_on_log || true)
expect "callbacks that the module should have lost" 0 "$module"

ask() { curl -fsS "127.0.0.1:$PROMETHEUS_PORT/api/v1/query" --data-urlencode "query=$1"; }
has() { [[ $(ask "$1") == *'"value"'* ]]; }
eventually has 'weir_filter_limit_total{rule="device", outcome="refused"} == 4'
eventually has 'weir_bloom_ready{bloom="items"} == 1'
queries=$(sed -n 's/\\"/"/g; s/$__rate_interval/1m/g; s/^ *"expr": "\(.*\)"$/\1/p' monitoring/dashboard.json)
expect "the dashboard's queries" "$(grep -c '"expr"' monitoring/dashboard.json)" "$(wc -l <<<"$queries")"
while read -r query; do ask "$query" >/dev/null; done <<<"$queries"
echo "the demo answers as the README says, and Prometheus takes every query"
