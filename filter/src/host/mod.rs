//! Every call to Envoy. All of them pass through [`abi::Host`].

pub mod abi;
pub mod callout;
pub mod clock;
pub mod context;
#[cfg(target_arch = "wasm32")]
mod envoy;
pub mod http;
pub mod pipe;
pub mod seam;
pub mod shared;
pub mod undocumented;
pub mod vm;
