#!/usr/bin/env bash
# Checks the two ways to get Weir without a checkout: the archive $1, and `cargo install --git`.
set -euo pipefail
archive=$(realpath "$1")
cd "$(dirname "$0")/../../.."
repository=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

tar --extract --file "$archive" -C "$work"
cd "$work"/weir-*
if ldd weir | grep -F "$repository"; then
  echo "weir links a library in the checkout" >&2
  exit 1
fi
env -i ./weir check weir.json
envoy --mode validate --log-level error --config-path envoy.yaml

# It installs what is committed, not the working tree.
cargo install --locked --debug --git "file://$repository" --root "$work" weir-cli
"$work/bin/weir" render envoy weir.json --module weir.wasm | cmp - envoy.yaml
echo "the archive and the installed weir both work outside the checkout"
