//! Keeps requests for ids that do not exist from the application, and serves cached documents.

mod bloom;
mod cache;
mod fences;
mod guard;
mod outcome;
mod peeks;
mod presence;

pub use fences::Writes;
pub use guard::{Lookups, body_needed};
pub use peeks::Peek;
