//! The checks that the property tests run too. `make fuzz` runs each under libFuzzer.

#[path = "../../../shared-lib/core/tests/checks/mod.rs"]
pub mod core;
#[path = "../../../shared-lib/native/tests/checks/mod.rs"]
pub mod native;
