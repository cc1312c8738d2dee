//! Runs a keyed request at most once: claims its key, and then forwards, replays or refuses.

mod body;
mod detach;
mod forgery;
mod guard;
mod identify;
mod outcome;
mod replay;
mod run;
mod settle;
mod unread;

pub use forgery::{remove_forged_headers, writes_trusted_headers};
pub use guard::Idempotency;
pub use identify::Candidate;
pub use run::{HeldClaim, Sent};
