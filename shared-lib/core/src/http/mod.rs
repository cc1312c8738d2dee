//! As much of HTTP as the guards need.

mod answer;
pub mod grpc;
mod headers;
mod path;
pub mod protobuf;
mod request;

pub use answer::{Answer, UPSTREAM_TIME_HEADER};
pub use headers::{Headers, Place, names_a_credential};
pub use path::{Path, Pattern};
pub use request::{Field, Request, form_fields};
