//! Deduplication for message consumers, with no Envoy. The `weir` library exports these types.

#![deny(missing_docs)]

mod claims;
mod message;
mod ticket;
mod turn;

pub use claims::Consumer;
pub use message::{Attempt, Message, message_key};
pub use ticket::Ticket;
pub use turn::{InTransaction, Turn, one_ticket_each};
