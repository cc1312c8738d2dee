//! The wrapper that runs an HTTP filter for only some requests.

use serde::Serialize;

use super::any::{Extension, Message};

#[derive(Serialize)]
pub struct ExtensionWithMatcher {
    pub extension_config: Extension,
    pub xds_matcher: Matcher,
}

impl Message for ExtensionWithMatcher {
    const NAME: &str = "envoy.extensions.common.matching.v3.ExtensionWithMatcher";
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Matcher {
    MatcherList { matchers: Vec<FieldMatcher> },
}

#[derive(Serialize)]
pub struct FieldMatcher {
    pub predicate: Predicate,
    pub on_match: OnMatch,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Predicate {
    SinglePredicate { input: Extension, value_match: StringMatcher },
    NotMatcher(Box<Predicate>),
}

#[derive(Serialize)]
pub struct StringMatcher {
    pub exact: &'static str,
}

#[derive(Serialize)]
pub struct OnMatch {
    pub action: Extension,
}

#[derive(Serialize)]
pub struct RequestHeaderInput {
    pub header_name: &'static str,
}

impl Message for RequestHeaderInput {
    const NAME: &str = "envoy.type.matcher.v3.HttpRequestHeaderMatchInput";
}

#[derive(Serialize)]
pub struct SkipFilter {}

impl Message for SkipFilter {
    const NAME: &str = "envoy.extensions.filters.common.matcher.action.v3.SkipFilter";
}
