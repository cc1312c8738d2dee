# The module as an OCI image. Istio's agent takes `plugin.wasm` from the last layer.
FROM scratch
COPY weir.wasm /plugin.wasm
