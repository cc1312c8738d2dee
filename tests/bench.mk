.PHONY: bench

# `make bench ONLY="cell replay"` runs the rows whose names contain one of those words.
# LIMITADOR_SERVER names the peer's binary. docs/performance.md has the method.
bench: build
	@# Together with weir-cli, so that the two share their compiled dependencies.
	cargo build --locked --release -p weir-cli -p weir-c -p weir-bench-native
	cargo build --locked --profile wasm $(WASM) -p weir-bench-wasm
	@# The driver only starts programs and adds up, so it needs no optimising.
	cargo bench --profile dev $(NATIVE) --bench bench -- $(ONLY)
