//! Chooses the host at compile time: Envoy in the module, and whatever a test installs elsewhere.
//!
//! With one type behind it, the compiler turns each of the module's hostcalls into a direct call.

#[cfg(not(target_arch = "wasm32"))]
use std::{cell::RefCell, rc::Rc};

use super::abi::Host;

#[cfg(target_arch = "wasm32")]
#[inline(always)]
pub(super) fn host() -> &'static dyn Host {
    &super::envoy::Envoy
}

#[cfg(not(target_arch = "wasm32"))]
thread_local! {
    static INSTALLED: RefCell<Option<Rc<dyn Host>>> = const { RefCell::new(None) };
}

#[cfg(not(target_arch = "wasm32"))]
#[expect(clippy::expect_used, reason = "only tests are built this way")]
pub(super) fn host() -> Rc<dyn Host> {
    INSTALLED.with_borrow(Clone::clone).expect("a host is installed")
}

/// Sends this thread's hostcalls to `host`.
#[cfg(not(target_arch = "wasm32"))]
pub fn install(host: Rc<dyn Host>) {
    INSTALLED.set(Some(host));
}
