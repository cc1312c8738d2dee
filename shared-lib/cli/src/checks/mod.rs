//! Checks each Weir filter against the Envoy configuration around it: for `weir doctor` in a running
//! Envoy, and for `weir render` and `weir apply` in a file.

pub mod buffer;
mod chains;
pub mod detach;
mod filter;
mod installed;
mod proxy;
mod report;
mod rerouting;
pub mod routes;
pub mod search;

pub use chains::check_all;
pub use installed::as_weir;
pub use proxy::Proxy;
pub use report::{Level, Report};
