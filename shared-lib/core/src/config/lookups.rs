//! The settings of lookups.

use serde::Deserialize;

use super::{HeaderName, Match, Name, Percent, Pointer, Size, Span};
use crate::lookups::IdKind;

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct LookupRule {
    pub name: Name,
    /// Without `methods`, only GET, HEAD and gRPC calls are looked up.
    #[serde(default, rename = "match")]
    pub matches: Match,
    /// The type of the id. It must be the type of the bloom's column.
    pub id: IdKind,
    /// Where the id is. Default: the path parameter `{id}`.
    #[serde(default)]
    pub from: IdSource,
    /// The bloom to ask, as named in `weir bloom attach`.
    pub bloom: Option<Name>,
    /// How long to remember an id that the application did not find.
    pub cache_missing: Option<Span>,
    /// Needed for `cache_missing` without `bloom`: a new row may get 404 until that time is up.
    #[serde(default)]
    pub accept_stale_404: bool,
    /// As `cache.public`, for a rule that remembers only 404s.
    #[serde(default)]
    public: bool,
    /// Cache the application's JSON answers.
    pub cache: Option<CacheRule>,
    /// Weir's own 404, to match the application's. Default: a problem document.
    pub not_found: Option<NotFound>,
    /// The share of ids that are guarded; the others are only counted. Default: `100%`.
    #[serde(default)]
    pub enforce: Percent,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum IdSource {
    /// A parameter of `match.path`.
    Path(String),
    Query(String),
    Header(HeaderName),
    /// A field of a gRPC request, by number, such as `/1`.
    Protobuf(Pointer),
}

impl Default for IdSource {
    fn default() -> Self {
        Self::Path("id".to_owned())
    }
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct CacheRule {
    /// The longest that a document is kept.
    pub ttl: Span,
    /// These documents are the same for everybody, also where the application does not say so.
    #[serde(default)]
    public: bool,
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
        self.public || self.cache.as_ref().is_some_and(|cache| cache.public)
    }

    /// Where among the path's segments the parameter of this name is.
    pub fn place_of(&self, parameter: &str) -> Option<usize> {
        let mut parameters = self.matches.path.as_ref()?.parameters();
        parameters.find_map(|(place, name)| (name == parameter).then_some(place))
    }

    pub fn covers_writes(&self) -> bool {
        self.matches.names_methods()
    }
}

fn json() -> String {
    "application/json".to_owned()
}
