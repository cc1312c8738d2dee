//! One HTTP stream or MQTT connection, as its task sees it: something to await, forward or answer.

mod body;
mod connection;
mod connection_state;
mod event;
mod exact;
mod exchange;
mod handle;
mod request;
mod request_state;
mod response;
mod response_state;
mod resumed;

pub use body::{Body, Overflow};
pub use connection::Connection;
pub use connection_state::Interruption;
pub use event::{Event, Flow};
pub use exact::RouteHeaders;
pub use exchange::{Exchange, Verdict};
pub use handle::Stream;
pub use response::Ending;
pub use response_state::{Attempts, Watch};
