//! Receives Envoy's callbacks, and hands them to the runtime and the streams.

mod greeting;
mod http;
mod root;
#[cfg(target_arch = "wasm32")]
mod sdk;
mod tcp;
mod worker;

#[cfg(not(target_arch = "wasm32"))]
pub use {
    http::{Action, HttpFilter},
    root::Root,
    tcp::TcpFilter,
    worker::Vm,
};
