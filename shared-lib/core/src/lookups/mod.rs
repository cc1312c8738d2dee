//! Lookups: ids, the bloom that knows which exist, and the rules of the cache.

pub mod bloom;
pub mod cache_rules;
mod id;
pub mod meta;
mod operations;
mod target;
mod variant;

pub use id::IdKind;
pub use operations::{
    CacheEntry, CachePeek, CacheRead, CacheWrite, Cached, Check, Fill, Pages, PagesReply, Presence,
    Version, document_key,
};
pub use target::{id_in_head, id_in_message, rule_for, written_documents};
pub use variant::{Destination, Vary};
