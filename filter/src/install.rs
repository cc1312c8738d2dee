//! The same module as a program, which is all that `cargo install` takes.

#![no_main]

#[cfg(not(target_arch = "wasm32"))]
compile_error!("the filter runs in Envoy: add `--target wasm32-unknown-unknown`");

mod entry;
mod flow;
mod guards;
mod host;
mod runtime;
mod stream;
