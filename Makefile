# Everything runs on the Rust of rust-toolchain.toml and the pinned tools in .tools/. `make tools` installs both.

TOOLS := $(CURDIR)/.tools
export PATH := $(TOOLS)/bin:$(PATH)
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda || true)
VENV := .tools/python
WASM := --target wasm32-unknown-unknown
FUZZ_CRATE := --manifest-path tests/fuzz/Cargo.toml
# Always the same packages, so that their dependencies are compiled once for the demo and the tests.
NATIVE := --locked --workspace --exclude weir-filter
# `PROFILE=debug` makes the program and the library sooner, and slower.
PROFILE ?= release
SHIPPED := $(if $(filter debug,$(PROFILE)),$(NATIVE) --all-targets,--locked --release -p weir-cli -p weir-c)
FILTER_TESTS := cargo test --locked --profile simulation -p weir-filter
# Must be the version of wasm-bindgen in Cargo.lock.
WASM_BINDGEN := 0.2.132

.PHONY: build module run test test-valgrind simulate lint tools clean

build: module
	cargo build $(SHIPPED)
	install target/$(PROFILE)/weir dist/weir
	install target/$(PROFILE)/libweir_c.so dist/libweir.so
	cp shared-lib/c/weir.h dist/

module: tools
	cargo build --locked --profile wasm $(WASM) -p weir-filter
	$(MAKE) --no-print-directory dist/weir.wasm

dist/weir.wasm: target/wasm32-unknown-unknown/wasm/weir_filter.wasm filter/exports.json filter/optimise
	mkdir -p dist
	filter/optimise $< $@

run: module
	cargo build $(NATIVE) --bin weir --example demo
	@WEIR_TEST_BINARY=target/debug/weir exec target/debug/examples/demo

# `make test ONLY=limits` runs the tests whose names contain that.
test: module .tools/bin/wasm-bindgen-test-runner $(VENV)/installed
	CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUNNER=wasm-bindgen-test-runner \
		cargo test --locked $(WASM) -p weir-core --test vectors
	$(FILTER_TESTS) $(ONLY)
	cargo build $(NATIVE) --all-targets
	cargo test $(NATIVE) --doc
	WEIR_TEST_BINARY=target/debug/weir \
		cargo nextest run $(NATIVE) --no-tests=warn $(ONLY)

# The C program of the tests, under the system's valgrind.
test-valgrind: fault-runs
	WEIR_TEST_BINARY=target/debug/weir WEIR_TEST_C_RUNNER="valgrind --error-exitcode=9 --leak-check=full \
		--errors-for-leak-kinds=definite,indirect" cargo nextest run $(NATIVE) library::c::a_c_program

# `make simulate SEED=7` repeats one run, and prints its events.
SEEDS ?= 1000000
simulate: tools
	WEIR_SEEDS=$(SEEDS) WEIR_SEED=$(SEED) $(FILTER_TESTS) the_promises_hold -- --nocapture

lint: tools $(VENV)/installed tests/fuzz/Cargo.lock
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	for folder in shared-lib/*/examples; do $(VENV)/bin/mypy --strict --cache-dir target/mypy $$folder || exit; done
	"$(TOOLS)/bin/actionlint" .github/workflows/*.yml
	cargo fmt --all --check
	cargo fmt --check $(FUZZ_CRATE)
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked $(WASM) -p weir-filter -p weir-core --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps -p weir
	cargo clippy $(FUZZ_CRATE) --no-default-features --target-dir target -- -D warnings
	@tree=$$(cargo tree --locked $(WASM) -p weir-filter -e normal --prefix none) || exit; \
	if echo "$$tree" | grep -E '^(tokio|redis) '; then echo "the filter must not link these"; exit 1; fi

tools: .tools/rust

.tools/rust: rust-toolchain.toml .tools/installed
	$(if $(shell command -v rustup),,$(error install rustup first))
	rustup toolchain install --no-self-update
	touch $@

.tools/installed: environment.yml
	$(if $(CONDA),,$(error install micromamba, mamba or conda first))
	rm -rf .tools
	"$(CONDA)" env create --quiet --yes --prefix "$(TOOLS)" --file environment.yml
	@# The wheel's own launcher would put Python between a test and Envoy.
	ln -sf ../lib/python3.12/site-packages/envoy/_bin/envoy .tools/bin/envoy
	chmod +x .tools/bin/envoy
	ln -sf ../sbin/mosquitto .tools/bin/mosquitto
	touch $@

.tools/bin/wasm-bindgen-test-runner: .tools/rust
	cargo install --locked --debug --force --root .tools --bin wasm-bindgen-test-runner \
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
