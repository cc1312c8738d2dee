# Images, the archive, and the checks that need Docker, Kubernetes or Prometheus.

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
REGISTRY ?= registry.example.com
ARCHIVE := weir-$(VERSION)-linux-$(shell uname -m)
# Each starts with the command that writes it.
RENDERED := envoy/envoy.yaml $(wildcard istio/*/envoyfilter.yaml istio/*/health-check.yaml)

.PHONY: rendered image dist test-compose test-kubernetes test-monitoring test-install

rendered: tools
	$(CARGO) build --locked --workspace --exclude weir-filter --all-targets
	for file in $(RENDERED); do \
		first=$$(head -n 1 $$file) && rest=$$(target/debug/$${first#\# }) || exit; \
		printf '%s\n' "$$first" "$$rest" >$$file; \
	done

image: module
	docker build --file envoy/Dockerfile --target service --tag $(REGISTRY)/weir:$(VERSION) \
		--build-arg RUST_IMAGE --build-arg BASE_IMAGE --build-arg PROFILE .
	docker build --file istio/module.Dockerfile --tag $(REGISTRY)/weir-module:$(VERSION) dist

dist: build
	rm -rf target/$(ARCHIVE) && mkdir -p target/$(ARCHIVE)
	cp -R dist/weir dist/weir.wasm envoy/weir.json envoy/with-drain envoy/monitoring envoy istio docs README.md LICENSE \
		target/$(ARCHIVE)
	cd target/$(ARCHIVE) && ./weir render envoy weir.json --module weir.wasm >envoy.yaml \
		&& ./weir schema >weir.schema.json
	tar --create --gzip --owner 0 --group 0 --file dist/$(ARCHIVE).tar.gz -C target $(ARCHIVE)
	cd dist && sha256sum $(ARCHIVE).tar.gz >$(ARCHIVE).tar.gz.sha256

# With STAND_INS=1 it pulls no image.
test-compose: $(if $(STAND_INS),tools)
	$(if $(STAND_INS),images=$$(tests/e2e/deploy/stand-ins.sh) && eval "$$images" &&) \
		tests/e2e/deploy/compose.sh

test-kubernetes: tools .tools/kubernetes/bin/kube-apiserver
	$(if $(ISTIO_CRDS),,$(error set ISTIO_CRDS to a file with Istio's CRDs))
	PATH="$(TOOLS)/kubernetes/bin:$$PATH" tests/e2e/deploy/kubernetes.sh "$(abspath $(ISTIO_CRDS))"

.tools/kubernetes/bin/kube-apiserver: istio/environment.yml .tools/installed
	rm -rf .tools/kubernetes
	"$(CONDA)" env create --quiet --yes --prefix "$(TOOLS)/kubernetes" --file $<
	touch $@

test-monitoring:
	promtool check config envoy/monitoring/prometheus.yml
	promtool test rules tests/e2e/deploy/alerts.test.yml

test-install: dist
	tests/e2e/deploy/install.sh dist/$(ARCHIVE).tar.gz
