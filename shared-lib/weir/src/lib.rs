//! Handle each message once, and keep Weir's blooms, from Rust.
//!
//! A broker delivers at least once. This library remembers which messages a consumer has handled,
//! in Postgres, so that it can skip the repeats. It needs no Envoy and no `weir serve`, and shares
//! their ledger: `weir key list` shows its messages. It runs on Tokio.
//!
//! # Opening it
//!
//! Open one [`Weir`] for the process, and clone it. It makes its tables, in the schema `weir`, and
//! deletes expired ids in the background.
//!
//! ```no_run
//! # async fn example() -> weir::Result<()> {
//! let weir = weir::Weir::builder("shop").postgres("postgres://weir@localhost/shop").open().await?;
//! let payments = weir.consumer("payments");
//! # Ok(())
//! # }
//! ```
//!
//! # Work that is in Postgres: exactly once
//!
//! [`Consumer::claim_in`] claims the message inside your own transaction. The claim and the work
//! commit together or not at all, so no crash can lose a message or repeat it.
//!
//! ```no_run
//! # async fn example(payments: weir::Consumer, mut database: weir::tokio_postgres::Client) -> weir::Result<()> {
//! use weir::{InTransaction, Message};
//!
//! let transaction = database.transaction().await?;
//! let message = Message::new("order-17", br#"{"total": 30}"#);
//! if payments.claim_in(&transaction, message).await? == InTransaction::First {
//!     transaction.execute("insert into charges values ('order-17', 30)", &[]).await?;
//! }
//! transaction.commit().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Other work: at most once
//!
//! A call to a payment provider cannot join a transaction. So [`Consumer::claim`] commits the claim
//! first, and [`Consumer::complete`] records the result afterwards. If the consumer dies in between,
//! nobody knows whether the work was done, and the next delivery is told just that.
//!
//! ```no_run
//! # async fn example(payments: weir::Consumer) -> weir::Result<()> {
//! use weir::{Attempt, Message, Turn};
//!
//! // A claim that times out may have been committed. Under one attempt, it is safe to send again.
//! let message = Message::new("order-17", br#"{"total": 30}"#).with_attempt(Attempt::random());
//! let turn = loop {
//!     match payments.claim(message).await {
//!         Err(error) if error.is_transient() => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
//!         turn => break turn?,
//!     }
//! };
//! match turn {
//!     Turn::First(ticket) => { /* charge the card */ payments.complete(&ticket, b"receipt").await? }
//!     Turn::Duplicate(_receipt) => { /* acknowledge it */ }
//!     Turn::Running { retry_after } => { /* have it delivered again then */ }
//!     Turn::Unknown { .. } | Turn::OtherPayload => { /* send it to a dead-letter queue */ }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! # Blooms
//!
//! The filter answers 404 for an id that a bloom does not hold. [`Weir::bloom`] does the jobs of
//! `weir bloom`, for a program that sets up its own tables or makes its own ids. It needs Redis too.
//!
//! ```no_run
//! # async fn example(weir: weir::Weir) -> weir::Result<()> {
//! let status = weir.bloom("items")?.attach_table("shop.items", "id").await?;
//! println!("{} ids in {} bytes", status.ids, status.bytes);
//! # Ok(())
//! # }
//! ```
//!
//! # Errors, logs and metrics
//!
//! Each [`Error`] has a [kind](ErrorKind), and says whether it is [transient](Error::is_transient).
//! Background work reports through `tracing`, and each turn is counted as `weir_messages_total`
//! through `metrics`, if the program has installed a subscriber or a recorder. Weir installs neither.

#![deny(missing_docs)]

mod bloom;
mod open;

pub use bloom::Bloom;
pub use open::{Builder, Weir};
pub use weir_core::{idempotency::Store, lookups::IdKind};
/// The version of the Postgres client whose transactions [`Consumer::claim_in`] takes.
pub use weir_native::tokio_postgres;
pub use weir_native::{
    Error, ErrorKind, Result,
    consumer::{Attempt, Consumer, InTransaction, Message, Ticket, Turn},
    lookups::{Column, Status as BloomStatus},
};

fn name(text: &str) -> Result<weir_native::Name> {
    text.parse().map_err(|error| Error::new(ErrorKind::Invalid, error))
}
