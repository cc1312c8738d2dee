//! The cache's key within one document: everything that may shape the application's answer.

use std::collections::BTreeSet;

use crate::{
    config::{IdSource, LookupRule, Policy},
    digest::{Hasher, ShortDigest},
    http::{Answer, Request, names, sort_by_name},
    tags::Proxy,
};

/// The maximum number of request headers that a rule's answers may vary by.
const MAX_VARY: usize = 8;

/// Proxies write these, and frameworks build URLs or choose a handler from them, or a format. So an
/// application that answers by them seldom lists them in `Vary`.
const ALWAYS: [&str; 14] = [
    ":authority",
    ":path",
    ":scheme",
    "accept",
    "forwarded",
    "x-envoy-original-path",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-prefix",
    "x-forwarded-proto",
    "x-forwarded-scheme",
    "x-forwarded-ssl",
    "x-original-url",
    "x-rewrite-url",
];

/// Where Envoy sends a request.
#[derive(PartialEq, Eq)]
pub enum Destination {
    /// The names of its virtual host, route and cluster.
    Named([Vec<u8>; 3]),
    /// The route has no name, or is yet to be chosen again. So this holds the cluster and the
    /// metadata, and every header counts, because a route may match on any.
    Unknown([Vec<u8>; 2]),
}

/// The request headers that a rule's answers have been seen to vary by.
///
/// A variant is a digest of these names with their values, and an answer is stored only under one
/// that covers its `Vary`. So proxies that know different names miss, but never mismatch.
#[derive(Clone, Debug)]
pub struct Vary {
    names: BTreeSet<String>,
    /// Those of them that came from a `Vary`.
    learned: BTreeSet<String>,
    max: usize,
    /// The fields of the meta view, which is stored with the document.
    fields: Vec<String>,
}

impl Vary {
    pub fn new(config: &Policy, rule: &LookupRule) -> Self {
        let forwarded = config.tags.values().filter_map(|tag| tag.forward.as_deref());
        let mut names = BTreeSet::new();
        names.extend(forwarded.chain(ALWAYS).map(str::to_owned));
        if let IdSource::Header(id) = &rule.from {
            names.insert(id.to_string());
        }
        let fields = rule.cache.iter().flat_map(|cache| &cache.meta).map(ToString::to_string);
        // Two rules may share a bloom's documents, and only one of them be public.
        let fields = fields.chain(rule.is_public().then(|| "public".to_owned())).collect();
        Self { max: names.len() + MAX_VARY, names, learned: BTreeSet::new(), fields }
    }

    /// Says whether the answer can be cached under the names that are now known.
    pub fn learn(&mut self, answer: &Answer) -> bool {
        let listed = answer.headers.members("vary");
        let mut names: Vec<_> =
            listed.map(|name| String::from_utf8_lossy(name).to_ascii_lowercase()).collect();
        if answer.headers.has("content-encoding") {
            names.push("accept-encoding".to_owned());
        }
        let mut new = Vec::new();
        for name in names {
            if name == "*" || is_never_repeated(&name) {
                return false;
            }
            if !self.names.contains(&name) && !new.contains(&name) {
                new.push(name);
            }
            if self.names.len() + new.len() > self.max {
                return false;
            }
        }
        for name in new {
            self.learned.insert(name.clone());
            self.names.insert(name);
        }
        true
    }

    pub fn variant(
        &self,
        request: &Request,
        destination: &Destination,
        proxy: &impl Proxy,
    ) -> ShortDigest {
        let (place, is_named): (&[_], _) = match destination {
            Destination::Named(names) => (names, true),
            Destination::Unknown(facts) => (facts, false),
        };
        // The route may write such a header from the metadata. One that is not here may have been
        // removed by a filter that left its meaning in any other.
        let personal = || self.learned.iter().filter(|name| !is_negotiation(name));
        let is_known = is_named && personal().all(|name| request.headers.has(name));
        let hidden = personal().next().map(|_| {
            let metadata = proxy.metadata(&[]).unwrap_or_default().to_string();
            [metadata.into_bytes(), proxy.certificate().unwrap_or_default()]
        });
        let is_for_the_cache = |name: &str| name.starts_with("if-") || name == ":method";
        let mut keyed: Vec<_> = (request.headers.iter())
            .filter(|(name, _)| {
                self.names.contains(&name.replace('_', "-"))
                    || self.names.contains(*name)
                    || !is_known && !names::is_per_attempt(name) && !is_for_the_cache(name)
            })
            .collect();
        sort_by_name(&mut keyed);
        let further = self.names.iter().filter(|name| !ALWAYS.contains(&name.as_str()));
        Hasher::new("variant 2")
            .list(&self.fields)
            .list(place)
            .list(further)
            .list(hidden.iter().flatten())
            .list(keyed.into_iter().flat_map(|(name, value)| [name.as_bytes(), value]))
            .finish()
            .short()
    }
}

/// Whether a request's header says what its client can read, and so is left alone by proxies.
fn is_negotiation(name: &str) -> bool {
    names::is_routine(name) || name.starts_with("access-control-")
}

fn is_never_repeated(name: &str) -> bool {
    names::is_per_attempt(name) && !ALWAYS.contains(&name)
}
