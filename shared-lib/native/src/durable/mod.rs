//! Keeps what operators enter in Postgres, with Redis as the copy that requests read.
//!
//! A *collection* is one namespace's devices, or its overrides. Every change is made by a script in
//! Redis, which also notes it in a journal there, so a writer that has no Postgres needs nothing
//! else. Under a lock in Postgres, the records that the journal names are then *saved* with a new
//! version, and Redis is marked with that version. A Redis with an older mark, or none, is first
//! *restored*: it gets the records saved since, and the unsaved changes are replayed on top.

mod audit;
mod collection;
mod copy;
mod discovery;
mod nodes;
mod persistence;
mod store;
mod turn;

pub(crate) use audit::Audit;
pub(crate) use collection::{Collection, Kind};
pub(crate) use discovery::Discovery;
pub use store::DurableStore;

/// How many records one call reads or writes, which takes Redis a few milliseconds at most.
const PAGE: usize = 500;

/// An id and its JSON, or `None` if it was removed.
pub(crate) type Record = (String, Option<String>);

/// Declares a Lua script that lies beside the calling file, and uses `prelude.lua`.
macro_rules! collection_script {
    ($name:ident, $file:literal) => {
        static $name: std::sync::LazyLock<$crate::stores::redis::Script> =
            std::sync::LazyLock::new(|| {
                $crate::stores::redis::Script::new(concat!(
                    include_str!("../durable/prelude.lua"),
                    include_str!($file)
                ))
            });
    };
}
pub(crate) use collection_script;
