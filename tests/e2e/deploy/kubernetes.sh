#!/usr/bin/env bash
# Applies istio/ to a kube-apiserver of its own, on loopback, that has the CRDs in the file $1.
set -euo pipefail
cd "$(dirname "$0")/../../.."
crds=$1 work=$(mktemp -d) host=127.63.$((RANDOM % 256)).$((RANDOM % 254 + 1))
trap 'kill -KILL $(jobs -p); wait 2>/dev/null; rm -rf "$work"' EXIT

openssl genrsa -out "$work/accounts.key" 2048
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >"$work/tokens.csv"
etcd --data-dir "$work/etcd" --listen-peer-urls "http://$host:12380" \
  --listen-client-urls "http://$host:12379" --advertise-client-urls "http://$host:12379" &>"$work/etcd.log" &
kube-apiserver --etcd-servers "http://$host:12379" --cert-dir "$work" \
  --bind-address "$host" --advertise-address "$host" --secure-port 16443 --endpoint-reconciler-type none \
  --token-auth-file "$work/tokens.csv" --service-account-issuer https://weir.example \
  --service-account-key-file "$work/accounts.key" --service-account-signing-key-file "$work/accounts.key" \
  &>"$work/apiserver.log" &

kube() {
  kubectl --kubeconfig /dev/null --cache-dir "$work/cache" --server "https://$host:16443" \
    --certificate-authority "$work/apiserver.crt" --token "$token" "$@"
}
until kube get --raw /readyz &>/dev/null; do
  ((SECONDS < 180)) || { tail "$work"/*.log; exit 1; }
  sleep 1
done
kube create --filename "$crds" >/dev/null
kube wait --for condition=Established --timeout 60s crd --all >/dev/null
kube create namespace shop
kube create namespace istio-system

# With this label, a pod that breaks the strictest Pod Security Standard draws a warning.
kube apply --filename istio/service/namespace.yaml
kube label namespace weir-system pod-security.kubernetes.io/warn=restricted
for base in istio istio/gateway istio/gateway-addresses; do
  kustomize build $base | kube apply --validate=strict --warnings-as-errors --filename -
done

render() { target/debug/weir render "$@" --namespace shop | kube apply --validate=strict --warnings-as-errors --filename -; }
filter=(istio istio/gateway-addresses/weir.json --module /weir.wasm)
render "${filter[@]}" --name gateway-api --gateway-name edge --port 80
render "${filter[@]}" --name waypoint --waypoint waypoint --for-service shop.shop.svc.cluster.local:8000
render "${filter[@]}" --name one-port --selector app=shop --port 8000
render istio istio/gateway/weir.json --module /weir.wasm --name https --gateway-name edge --port 443 \
  --sni '*' --routes https.443.default.edge.shop
render istio envoy/mqtt.json --module /weir.wasm --selector app=broker --port 1883
render health-check --waypoint waypoint

kube --namespace shop create deployment shop --image shop
for patch in istio/*.patch.yaml; do
  kube --namespace shop patch deployment shop --patch-file "$patch" --warnings-as-errors
done

# The schema must be in force, or all of that proved nothing.
said=$(sed s/INSERT_BEFORE/INSERT_NEAR/ istio/sidecar/envoyfilter.yaml | kube apply --filename - 2>&1 || true)
if [[ $said != *INSERT_NEAR* ]]; then
  echo "a broken EnvoyFilter was not refused for its fault: $said" >&2
  exit 1
fi
echo "kube-apiserver accepted every manifest, and refused a broken one"
