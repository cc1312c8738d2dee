//! As much of HTTP as the guards need.

mod answer;
pub mod encoding;
pub mod grpc;
mod headers;
pub mod multipart;
pub mod names;
mod path;
mod pattern;
pub mod protobuf;
mod request;

pub use answer::{Answer, UPSTREAM_TIME_HEADER};
pub use headers::{Headers, Place, sort_by_name, split_unquoted};
pub use path::Path;
pub use pattern::{Pattern, without_format};
pub use request::{Field, Request, form_fields, split_at, values_named};
