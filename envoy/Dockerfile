# Built from the repository's root. The targets are `service`, `shop` and `envoy`.

ARG RUST_IMAGE=rust:1.100.1-bookworm
ARG BASE_IMAGE=debian:bookworm-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.3
ARG ENVOY_IMAGE=envoyproxy/envoy:v1.40.2

FROM ${RUST_IMAGE} AS build
RUN rustup target add wasm32-unknown-unknown
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY filter filter
COPY shared-lib shared-lib
COPY tests tests
# `release` or `debug`.
ARG PROFILE=release
RUN cargo build --locked --profile wasm --target wasm32-unknown-unknown -p weir-filter \
 && cargo build --locked --profile "$(echo "$PROFILE" | sed s/debug/dev/)" \
      --workspace --exclude weir-filter --bin weir --example shop \
 && mkdir -p /out/empty \
 && cp target/wasm32-unknown-unknown/wasm/weir_filter.wasm /out/weir.wasm \
 && cp "target/$PROFILE/weir" "target/$PROFILE/examples/shop" /out/ \
 && rm -rf target

FROM ${BASE_IMAGE} AS service
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/weir /usr/local/bin/
COPY envoy/healthy /usr/local/bin/
# A volume that is mounted here takes this owner.
COPY --from=build --chown=65532:65532 /out/empty /etc/weir
USER 65532:65532
ENV WEIR_LISTEN=0.0.0.0:7070
EXPOSE 7070
ENTRYPOINT ["weir"]
CMD ["serve"]

FROM ${BASE_IMAGE} AS shop
COPY --from=build /out/shop /usr/local/bin/
COPY envoy/healthy /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["shop"]

# With the tools and the script that make dist/weir.wasm.
FROM ${MICROMAMBA_IMAGE} AS module
RUN micromamba install --yes --name base --channel conda-forge binaryen=121
COPY filter/optimise filter/exports.json /tmp/
COPY --from=build /out/weir.wasm /tmp/built.wasm
RUN micromamba run --name base /tmp/optimise /tmp/built.wasm /tmp/weir.wasm

FROM ${ENVOY_IMAGE} AS envoy
COPY --from=module /tmp/weir.wasm /etc/envoy/
COPY envoy/healthy envoy/with-drain /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["with-drain", "127.0.0.1:9901"]
CMD ["envoy", "-c", "/etc/weir/envoy.yaml"]
