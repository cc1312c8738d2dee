//! The settings of lookups.

use serde::Deserialize;

use super::{HeaderName, Match, Name, Percent, Pointer, Size, Span};
use crate::lookups::IdKind;

#[derive(Debug)]
pub struct LookupRule {
    pub name: Name,
    pub matches: Match,
    pub id: IdKind,
    pub from: IdSource,
    pub bloom: Option<Name>,
    pub cache_missing: Option<Span>,
    pub cache: Option<CacheRule>,
    pub not_found: Option<NotFound>,
    pub enforce: Percent,
    /// Either `public` or `cache.public`.
    pub(super) public: bool,
}

#[derive(Debug)]
pub enum IdSource {
    /// The index of a segment of the path.
    Path(usize),
    Query(String),
    Header(HeaderName),
    Protobuf(Pointer),
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct CacheRule {
    /// The longest that a document is kept.
    pub ttl: Span,
    /// These documents are the same for everybody, also where the application does not say so.
    #[serde(default)]
    pub(super) public: bool,
    /// The fields that `?view=meta` returns.
    #[serde(default)]
    pub meta: Vec<Pointer>,
    /// A larger document is not cached. Default: `1MB`; at most `16MB`.
    #[serde(default = "Size::megabyte")]
    pub max_answer: Size,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct NotFound {
    /// For gRPC, the status message.
    pub body: String,
    /// Default: `application/json`.
    #[serde(default = "json")]
    pub content_type: String,
}

impl LookupRule {
    /// The name that cached documents are kept and invalidated under.
    pub fn collection(&self) -> &Name {
        self.bloom.as_ref().unwrap_or(&self.name)
    }

    /// Whether answers of the application are kept in Redis.
    pub fn caches(&self) -> bool {
        self.cache.is_some() || self.bloom.is_none() && self.cache_missing.is_some()
    }

    /// Whether answers are shared although they are not marked `public` or `s-maxage`.
    pub fn is_public(&self) -> bool {
        self.public
    }

    pub fn covers_writes(&self) -> bool {
        self.matches.names_methods()
    }
}

fn json() -> String {
    "application/json".to_owned()
}
