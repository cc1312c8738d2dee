//! What the filter asks the service about ids and cached documents.

use serde::{Deserialize, Serialize};

use super::{IdKind, bloom::Layout};
use crate::{
    Micros,
    digest::{Hasher, ShortDigest},
    wire::{Lane, Operation},
};

/// The freshness check. The service answers from a feed read that began after this was sent, so
/// it knows every row that was committed before the request arrived.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub bloom: String,
    pub kind: IdKind,
    pub id: String,
    /// Set when the application has answered 404 for this id: look in the table itself, and
    /// remember for this long if the id is not there.
    pub missed: Option<Micros>,
}

impl Operation for Check {
    /// With the seed of the build that answered.
    type Reply = (Presence, u64);
    const PATH: &'static str = "/v1/batch/checks";

    fn lane(&self) -> Lane {
        Lane::to(Self::PATH).with_small_replies()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Maybe,
    /// The bloom does not hold it.
    Absent,
    /// The bloom holds it, but the table does not.
    Missing,
    /// With the reason.
    NotReady(String),
}

/// Asks for a run of a bloom's pages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pages {
    pub bloom: String,
    pub first: u32,
}

impl Pages {
    pub const PER_REPLY: usize = 64;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PagesReply {
    pub layout: Layout,
    #[serde(with = "serde_bytes")]
    pub pages: Vec<u8>,
}

impl Operation for Pages {
    /// `None` while the bloom is not ready.
    type Reply = Option<PagesReply>;
    const PATH: &'static str = "/v1/batch/pages";

    fn lane(&self) -> Lane {
        Lane::to(Self::PATH).in_background()
    }
}

/// Changes whenever a document is invalidated.
pub type Version = [u8; 16];

pub fn document_key(id: &str) -> ShortDigest {
    Hasher::new("document").part(id).finish().short()
}

/// One representation of one document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheEntry {
    pub collection: String,
    pub document: ShortDigest,
    pub variant: ShortDigest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheRead {
    pub entry: CacheEntry,
    /// Read the `meta` part and not the `detail`.
    pub meta: bool,
    /// Where this credential's remembered 404 would be.
    pub missing_variant: Option<ShortDigest>,
    /// The collection is a bloom, so serve nothing unless its feed is being followed.
    pub follows_feed: bool,
}

impl Operation for CacheRead {
    type Reply = Cached;
    const PATH: &'static str = "/v1/batch/cache-reads";
}

/// A read that changes nothing. It gives a small document's hit, or else [`Cached::Bypass`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CachePeek(pub CacheRead);

impl CachePeek {
    /// What a script returns in its own reply: `INLINE_BYTES` in `budgets.lua`.
    pub const MAX_BYTES: usize = 16 << 10;
}

impl Operation for CachePeek {
    type Reply = Cached;
    const PATH: &'static str = "/v1/batch/cache-peeks";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cached {
    Hit {
        #[serde(with = "serde_bytes")]
        answer: Vec<u8>,
        age: Micros,
    },
    /// Ask the application, and fill under this version.
    Miss(Version),
    /// Another request is asking the application.
    Filling,
    /// The cache cannot be trusted now.
    Bypass,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CacheWrite {
    /// Ends a miss, and lets the requests that wait on it go on.
    Finish { entry: CacheEntry, version: Version, fill: Fill },
    /// Drops a document, and sets no fence.
    Invalidate { collection: String, document: ShortDigest },
    /// Sent before a write is forwarded. It drops the document and fences it for five minutes.
    /// While any writer's fence stands, the document is neither served nor stored.
    Begin { collection: String, document: ShortDigest, writer: [u8; 16] },
    /// Drops the document again, and removes this writer's fence. A write that is not `finished`
    /// may still commit, so it leaves a fence for five minutes from now.
    End { collection: String, document: ShortDigest, writer: [u8; 16], finished: bool },
    /// Drops every document of the collection.
    Clear { collection: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fill {
    Store {
        /// It differs from the one that was read if the answer varies in a new way.
        variant: ShortDigest,
        ttl: Micros,
        #[serde(with = "serde_bytes")]
        detail: Vec<u8>,
        #[serde(with = "serde_bytes")]
        meta: Option<Vec<u8>>,
    },
    /// The answer may not be shared, so others need not wait for one.
    Uncacheable,
    /// No answer came. The next request takes over.
    Abandoned,
}

impl CacheWrite {
    pub fn collection(&self) -> &str {
        match self {
            Self::Finish { entry, .. } => &entry.collection,
            Self::Invalidate { collection, .. }
            | Self::Begin { collection, .. }
            | Self::End { collection, .. }
            | Self::Clear { collection } => collection,
        }
    }
}

impl Operation for CacheWrite {
    type Reply = ();
    const PATH: &'static str = "/v1/batch/cache-writes";

    fn lane(&self) -> Lane {
        let bytes = match self {
            // A write waits for this one, and probes if it fails.
            Self::Begin { .. } => {
                return Lane { number: 2, ..Lane::to(Self::PATH).without_breaker() };
            }
            Self::Finish { fill: Fill::Store { detail, .. }, .. } => detail.len(),
            _ => 0,
        };
        Lane::to(Self::PATH).carrying(bytes).in_background()
    }
}
