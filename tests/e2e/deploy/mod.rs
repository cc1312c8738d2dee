//! The shipped Envoy, Istio and monitoring files.
