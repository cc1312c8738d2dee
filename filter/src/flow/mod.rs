//! Takes a request or a connection through the guards, in the way of its protocol.

mod body_tags;
mod guards;
pub mod http;
pub mod mqtt;
mod redirect;
mod settle;

pub use guards::Guards;
