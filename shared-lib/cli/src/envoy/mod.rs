//! The part of Envoy's API that `weir render` writes and the checks read, in protobuf's JSON
//! form. Fields have Envoy's names, and are written in the order that they are declared.
//!
//! The checks must accept any Envoy. So unknown fields are ignored, absent ones take their
//! default, and those that only `render` needs are `skip_deserializing`.

pub mod address;
pub mod admin;
pub mod any;
pub mod bootstrap;
pub mod cluster;
pub mod connection_manager;
pub mod discovery;
pub mod duration;
pub mod file;
pub mod health_check;
pub mod http_filters;
pub mod listener;
pub mod matcher;
pub mod network_filters;
pub mod route;
pub mod wasm;
pub mod with_json;
