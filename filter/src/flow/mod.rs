//! Takes a request through the guards, in the way of its protocol.

mod guards;
pub mod http;
mod redirect;

pub use guards::Guards;
