#!/usr/bin/env bash
# Builds stand-ins for the official images from the pinned tools and Debian's gcc and prometheus, for
# a machine that reaches no registry. Prints the variables that make docker-compose use them.
set -euo pipefail
cd "$(dirname "$0")/../../.."
tools=$(realpath .tools)
rust=$(rustc --print sysroot)
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

# The files, and the libraries that they link, each by the name that is asked for.
with_libraries() {
  printf '%s\n' "$@"
  ldd "$@" | grep -oP '/\S+(?= \(0x)' | xargs realpath --no-symlinks
}

# image NAME [DOCKERFILE_LINE...] holds a shell, what is in $root, and the paths on standard input.
image() {
  local name=weir-stand-in-$1 line changes=()
  for line in "ENV PATH=/usr/local/bin:$rust/bin:$tools/bin:/usr/bin:/bin" "${@:2}"; do
    changes+=(--change "$line")
  done
  mkdir -p "$root"/{etc,usr/local/bin} && install -d -m 1777 "$root/tmp"
  printf 'root:x:0:0::/root:/bin/sh\npostgres:x:999:999::/tmp:/bin/sh\n' >"$root/etc/passwd"
  { cat; with_libraries /bin/{sh,bash,cp,mkdir,rm,sed,sleep,test}; } | sort -u |
    tar --create --dereference --absolute-names --transform 's,^/,,' --files-from - -C "$root" . |
    docker import "${changes[@]}" - "$name" >&2
  rm -rf "${root:?}"/*
  echo "export ${1^^}_IMAGE=$name"
}

script() {
  install -D -m 755 <(printf '#!/bin/sh\nset -e\n%s\n' "$2") "$root/usr/local/bin/$1"
}

# Any Rust program links these, and the official image has them.
with_libraries /lib/*-linux-gnu/lib{gcc_s.so.1,m.so.6} | image base

script micromamba 'if [ "$1" = run ]; then shift 3; exec "$@"; fi'
with_libraries "$tools"/bin/wasm-{opt,metadce} /bin/mv /usr/bin/{dirname,wc} | image micromamba

with_libraries "$tools/bin/envoy" | image envoy 'CMD ["envoy", "-c", "/etc/envoy/envoy.yaml"]'

with_libraries "$tools"/bin/redis-{server,cli} |
  image redis 'CMD ["redis-server", "--protected-mode", "no"]'

with_libraries "$tools/bin/mosquitto" | image mosquitto 'USER 65532'

script start 'echo "$POSTGRES_PASSWORD" >/tmp/password
initdb --no-sync --encoding UTF8 --auth scram-sha-256 --pwfile /tmp/password /tmp/data
echo "host all all all scram-sha-256" >>/tmp/data/pg_hba.conf
exec postgres -D /tmp/data -h "*" -k /tmp'
{
  with_libraries "$tools"/bin/{postgres,initdb,pg_isready} "$tools"/lib/{plpgsql,dict_snowball}.so
  ls -d "$tools"/share/{*.bki,*.sql,*.txt,*.sample,extension,timezonesets,tsearch_data,zoneinfo}
} | image postgres 'USER postgres' 'CMD ["start"]'

with_libraries /usr/bin/prometheus |
  image prometheus 'WORKDIR /tmp' 'CMD ["prometheus", "--config.file=/etc/prometheus/prometheus.yml"]'

# It holds the crates too, and those that this checkout has compiled, so the build needs no network.
script rustup "test -d $rust/lib/rustlib/\$3"
mkdir "$root/src"
find target/{debug,wasm,wasm32-unknown-unknown/wasm}/build -mindepth 1 -maxdepth 1 ! -name 'weir*' |
  xargs cp --archive --parents --target-directory "$root/src"
cargo_home=${CARGO_HOME:-$HOME/.cargo}
{
  gcc=$(dirname "$(cc -print-libgcc-file-name)")
  libc=$(dirname "$(realpath "$(cc -print-file-name=libc.so)")")
  with_libraries "$rust"/bin/{cargo,rustc} /usr/bin/{cc,as,ar,ld} "$gcc"/{cc1,collect2,lto-wrapper} \
    "$rust"/lib/rustlib/*/bin/rust-lld
  ls -d "$gcc"/{include,*.o,libgcc*,liblto_plugin.so} /usr/include /etc/ssl/certs/ca-certificates.crt \
    "$libc"/{*crt*.o,lib{c,m}.so*,libgcc_s.so.1,lib{c_nonshared,dl,rt,util,pthread}.a} \
    "$rust"/lib/rustlib/*/lib "$rust"/lib/rustlib/*/bin/gcc-ld "$cargo_home"/registry/{index,cache,src}
  # These two are linker scripts, which name further files.
  grep -ohP ' \K/\S*/lib\S+' "$libc"/lib{c,m}.so
} | image rust "ENV CARGO_HOME=$cargo_home CARGO_NET_OFFLINE=true"
echo "export PROFILE=debug"
