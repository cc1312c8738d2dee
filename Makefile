# Everything runs on the pinned tools in .tools/, which `make tools` installs.

TOOLS := $(CURDIR)/.tools
export PATH := $(TOOLS)/bin:$(PATH)
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda || true)
# By its path, because make looks a command up before it exports PATH.
CARGO := "$(TOOLS)/bin/cargo"
VENV := .tools/python
WASM := --target wasm32-unknown-unknown
WASM_FEATURES := --enable-bulk-memory --enable-nontrapping-float-to-int --enable-sign-ext \
	--enable-simd --enable-multivalue --enable-reference-types
FUZZ_CRATE := --manifest-path tests/fuzz/Cargo.toml
FILTER_TESTS := $(CARGO) test --locked --profile simulation -p weir-filter
# Must be the version of wasm-bindgen in Cargo.lock.
WASM_BINDGEN := 0.2.132

.PHONY: build module run test simulate lint tools clean

build: module
	$(CARGO) build --locked --release -p weir-cli
	install target/release/weir dist/weir

module: tools
	$(CARGO) build --locked --profile wasm $(WASM) -p weir-filter
	$(MAKE) --no-print-directory dist/weir.wasm

dist/weir.wasm: target/wasm32-unknown-unknown/wasm/weir_filter.wasm filter/exports.json
	mkdir -p dist
	@# The SDK exports every callback, and Envoy would enter the VM for those that Weir ignores.
	"$(TOOLS)/bin/wasm-metadce" $(WASM_FEATURES) -f filter/exports.json $< -o $<.pruned >/dev/null
	"$(TOOLS)/bin/wasm-opt" $(WASM_FEATURES) -O3 --merge-similar-functions $<.pruned -o $@
	@size=$$(wc -c < $@); [ $$size -lt 1400000 ] || \
		{ echo "$@ has $$size bytes, and must stay under 1400000"; rm $@; exit 1; }

run: build
	$(CARGO) build --locked -p weir-tests --example demo
	@exec target/debug/examples/demo

# `make test ONLY=limits` runs the tests whose names contain that.
test: module .tools/bin/wasm-bindgen-test-runner $(VENV)/installed
	CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUNNER=wasm-bindgen-test-runner \
		$(CARGO) test --locked $(WASM) -p weir-core --test vectors
	$(FILTER_TESTS) $(ONLY)
	$(CARGO) build --locked --workspace --exclude weir-filter --all-targets
	$(CARGO) test --locked --workspace --exclude weir-filter --doc
	WEIR_TEST_BINARY=target/debug/weir \
		$(CARGO) nextest run --locked --workspace --exclude weir-filter --no-tests=warn $(ONLY)

# `make simulate SEED=7` repeats one run, and prints its events.
SEEDS ?= 1000000
simulate: tools
	WEIR_SEEDS=$(SEEDS) WEIR_SEED=$(SEED) $(FILTER_TESTS) the_promises_hold -- --nocapture

lint: tools $(VENV)/installed tests/fuzz/Cargo.lock
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy --strict --cache-dir target/mypy shared-lib
	$(CARGO) fmt --all --check
	$(CARGO) fmt --check $(FUZZ_CRATE)
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked $(WASM) -p weir-filter -p weir-core --all-targets -- -D warnings
	$(CARGO) clippy $(FUZZ_CRATE) --no-default-features --target-dir target -- -D warnings
	@tree=$$($(CARGO) tree --locked $(WASM) -p weir-filter -e normal --prefix none) || exit; \
	if echo "$$tree" | grep -E '^(tokio|redis) '; then echo "the filter must not link these"; exit 1; fi

tools: .tools/installed

.tools/installed: environment.yml
	$(if $(CONDA),,$(error install micromamba, mamba or conda first))
	rm -rf .tools
	"$(CONDA)" env create --quiet --yes --prefix "$(TOOLS)" --file environment.yml
	@# The wheel's own launcher would put Python between a test and Envoy.
	ln -sf ../lib/python3.12/site-packages/envoy/_bin/envoy .tools/bin/envoy
	chmod +x .tools/bin/envoy
	ln -sf ../sbin/mosquitto .tools/bin/mosquitto
	touch $@

.tools/bin/wasm-bindgen-test-runner: .tools/installed
	$(CARGO) install --locked --debug --force --root .tools --bin wasm-bindgen-test-runner \
		wasm-bindgen-cli@$(WASM_BINDGEN)

$(VENV)/installed: tests/requirements.txt .tools/installed
	.tools/bin/python -m venv --clear $(VENV)
	$(VENV)/bin/pip install --quiet --no-deps --requirement $<
	@# Fails if a dependency is not pinned.
	$(VENV)/bin/pip check
	touch $@

clean:
	rm -rf dist target

include envoy/deploy.mk tests/bench.mk tests/faults.mk
