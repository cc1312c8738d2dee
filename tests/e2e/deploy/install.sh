#!/usr/bin/env bash
# Gets Weir without a checkout, and guards a request with it: `install.sh archive FILE`, or
# `install.sh cargo`, which installs what is committed.
set -euo pipefail
archive=${2:+$(realpath "$2")}
cd "$(dirname "$0")/../../.."
repository=$PWD work=$(mktemp -d) host=127.62.$((RANDOM % 256)).$((RANDOM % 254 + 1))
trap 'jobs -p | xargs -r kill; wait; rm -rf "$work"' EXIT
cd "$work"

if [[ $1 == archive ]]; then
  tar --extract --file "$archive" --strip-components 1 --one-top-level=bin
  if ldd bin/weir bin/libweir.so | grep -F "$repository"; then
    echo "the archive links a library in the checkout" >&2
    exit 1
  fi
  (cd bin && envoy --mode validate --log-level error --config-path envoy.yaml)
  cc -Wall -Werror -x c - -Ibin -Lbin -lweir -o linked <<<'#include <weir.h>
    int main(void) { return weir_open(NULL, NULL)->kind != WEIR_ERROR_KIND_INVALID; }'
  LD_LIBRARY_PATH=bin ./linked
else
  from=(--locked --git "file://$repository" --root .)
  cargo install "${from[@]}" --debug weir-cli
  cargo install "${from[@]}" --force --features install --target wasm32-unknown-unknown --profile wasm weir-filter
fi

cat >weir.json <<'END'
{
  "namespace": "trial",
  "service": { "cluster": "weir", "timeout": "10s" },
  "limits": [{ "name": "all", "window": { "max": 2, "period": "1h" } }]
}
END
redis-server --bind "$host" --save '' --protected-mode no >redis.log &
python3 -m http.server --bind "$host" 8000 &>application.log &
env -i bin/weir serve --listen "$host:7070" --redis "redis://$host" 2>weir.log &
env -i bin/weir render envoy weir.json --listen "$host:8080" --admin "$host:9901" \
  --application "$host:8000" --service "$host:7070" >envoy.yaml
envoy --disable-hot-restart --concurrency 1 --config-path envoy.yaml 2>envoy.log &

for url in "$host:8000" "$host:7070/readyz" "$host:9901/ready"; do
  curl -sf --retry 60 --retry-delay 1 --retry-all-errors -o /dev/null "$url" || { tail ./*.log; exit 1; }
done
statuses=$(for _ in 1 2 3; do curl -s -o /dev/null -w '%{http_code} ' "$host:8080"; done)
[[ $statuses == "200 200 429 " ]] || { echo "expected 200 200 429, found $statuses" >&2; tail ./*.log; exit 1; }
env -i bin/weir doctor --envoy "$host:9901"
echo "the $1 install guards requests, outside the checkout"
