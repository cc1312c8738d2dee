# Images, the archive, and the checks that need Docker, Kubernetes or Prometheus.

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
REGISTRY ?= registry.example.com
ARCHIVE := weir-$(VERSION)-linux-$(shell uname -m)
# Each starts with the command that writes it.
RENDERED := envoy/envoy.yaml $(wildcard istio/*/envoyfilter.yaml istio/*/health-check.yaml)
# Istio checks a module against its linux/amd64 manifest. With provenance, buildx would push an index
# around that, and print the index's digest.
ONE_MANIFEST = --platform linux/amd64 $(shell docker buildx version >/dev/null 2>&1 && echo --provenance=false)
LAST_RELEASE := f10d272

.PHONY: rendered image dist test-compose test-kubernetes test-monitoring test-archive test-install test-upgrade

rendered: tools
	cargo build $(NATIVE) --all-targets
	for file in $(RENDERED); do \
		first=$$(head -n 1 $$file) && rest=$$(target/debug/$${first#\# }) || exit; \
		printf '%s\n' "$$first" "$$rest" >$$file; \
	done

image: module
	docker build --file envoy/Dockerfile --target service --tag $(REGISTRY)/weir:$(VERSION) \
		--build-arg RUST_IMAGE --build-arg BASE_IMAGE --build-arg PROFILE=$(PROFILE) .
	docker build $(ONE_MANIFEST) --file istio/module.Dockerfile --tag $(REGISTRY)/weir-module:$(VERSION) dist

dist: build
	rm -rf target/$(ARCHIVE) && mkdir -p target/$(ARCHIVE)
	cp -R dist/weir dist/weir.wasm dist/libweir.so dist/weir.h envoy/weir.json envoy/with-drain \
		envoy/monitoring istio docs README.md CHANGELOG.md LICENSE target/$(ARCHIVE)
	cp -R --parents shared-lib/*/examples target/$(ARCHIVE)
	cd target/$(ARCHIVE) && ./weir render envoy weir.json --module weir.wasm >envoy.yaml
	tar --create --gzip --owner 0 --group 0 --file dist/$(ARCHIVE).tar.gz -C target $(ARCHIVE)
	cd dist && sha256sum $(ARCHIVE).tar.gz >$(ARCHIVE).tar.gz.sha256

# With STAND_INS=1 it pulls no image.
test-compose: $(if $(STAND_INS),fault-runs)
	$(if $(STAND_INS),images=$$(tests/e2e/deploy/stand-ins.sh) && eval "$$images" &&) \
		tests/e2e/deploy/compose.sh

test-kubernetes: fault-runs .tools/kubernetes/bin/kube-apiserver
	$(if $(ISTIO_CRDS),,$(error set ISTIO_CRDS to a file with Istio's CRDs))
	PATH="$(TOOLS)/kubernetes/bin:$$PATH" tests/e2e/deploy/kubernetes.sh "$(abspath $(ISTIO_CRDS))"

.tools/kubernetes/bin/kube-apiserver: istio/environment.yml .tools/installed
	rm -rf .tools/kubernetes
	"$(CONDA)" env create --quiet --yes --prefix "$(TOOLS)/kubernetes" --file $<
	touch $@

test-monitoring:
	promtool check config envoy/monitoring/prometheus.yml
	promtool test rules tests/e2e/deploy/alerts.test.yml

test-archive: dist
	tests/e2e/deploy/install.sh archive dist/$(ARCHIVE).tar.gz

test-install: test-archive
	tests/e2e/deploy/install.sh cargo

# Builds the last release from git, stores data with it, and switches to this build.
test-upgrade: fault-runs
	mkdir -p target/last-release
	git archive $(LAST_RELEASE) | tar --extract -C target/last-release
	cd target/last-release && cargo build --locked -p weir-cli \
		&& cargo build --locked --profile wasm $(WASM) -p weir-filter
	$(DEBUG_WEIR) target/debug/examples/upgrade target/last-release/target/debug/weir \
		target/last-release/target/wasm32-unknown-unknown/wasm/weir_filter.wasm
