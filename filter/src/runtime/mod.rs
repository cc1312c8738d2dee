//! What tasks run on: an executor, timers, callouts, batches to the service, and metrics.

mod backoff;
mod budget;
mod callouts;
mod chore;
mod cohorts;
mod event_loop;
mod executor;
mod metrics;
mod outages;
mod queue;
mod service;
mod timers;
mod warnings;

pub use budget::{Budget, Holder, Need, Reservation};
pub use callouts::CalloutError;
pub use chore::Chore;
pub use event_loop::Runtime;
pub use executor::yield_now;
pub use metrics::Outcome;
pub use outages::{NoAnswer, Outages};
pub use queue::Unanswered;
