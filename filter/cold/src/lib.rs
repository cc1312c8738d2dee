//! The filter's code that no request runs.
//!
//! Stable Rust sets the optimisation level only per crate, and the `wasm` profile optimises this
//! one for size. Generic and `#[inline]` functions are compiled in the crate that calls them, so
//! that also covers all the code that serde derives for the filter JSON.

use weir_core::config::{ConfigError, Policy};

/// [`Policy::compile`], optimised for size.
#[inline(never)]
pub fn compile_policy(json: &[u8]) -> Result<Policy, ConfigError> {
    Policy::compile(json)
}
