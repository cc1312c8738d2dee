//! Finds the rule and the id that a request is about.

use super::IdKind;
use crate::{
    config::{IdSource, LookupRule, Policy},
    fit::Fit,
    http::{Request, grpc, protobuf, without_format},
    tags::Tags,
};

pub fn rule_for<'c>(config: &'c Policy, request: &Request, tags: &Tags) -> Option<&'c LookupRule> {
    // A PUT to an id that does not exist may be about to create it.
    let reads = || matches!(request.method(), "GET" | "HEAD") && !request.is_write();
    // An earlier rule that may match could be about other ids, so doubt ends the search.
    let fits = config.lookups.iter().map(|rule| (rule, rule.matches.fit(request, tags)));
    let mut fits = fits.filter(|(rule, _)| reads() || request.is_grpc() || rule.covers_writes());
    fits.find(|(_, fit)| fit.is_possible()).filter(|(_, fit)| *fit == Fit::Surely).map(|it| it.0)
}

/// `None` wherever the application might see another id than Weir does.
pub fn id_in_head(rule: &LookupRule, request: &Request) -> Option<String> {
    let written = match &rule.from {
        IdSource::Path(_) if rule.id == IdKind::Text && request.path.is_ambiguous() => None,
        IdSource::Path(_) if without_format(request.raw_path()).is_some() => None,
        IdSource::Path(_) => {
            let mut ids = ids_in_head(rule, request);
            return ids.next().filter(|first| ids.all(|other| other == *first));
        }
        IdSource::Query(name) => only(request.query(name)),
        IdSource::Header(name) => only(request.headers.alike(name)).map(Vec::from),
        IdSource::Protobuf(_) => None,
    };
    rule.id.parse(&written?)
}

/// Every id that an application may take a request at or below the rule's path to be about.
fn ids_in_head(rule: &LookupRule, request: &Request) -> impl Iterator<Item = String> {
    let patterns = rule.matches.paths();
    let below = |path: &&[Vec<u8>]| {
        patterns.is_empty() || patterns.iter().any(|own| own.fit_start(path).is_possible())
    };
    let mut paths = request.path.readings().filter(below);
    let written: Vec<Vec<u8>> = match &rule.from {
        IdSource::Path(index) => {
            let segments = paths.filter_map(|path| path.get(*index));
            let stem = |segment: &Vec<u8>| without_format(segment).map(Vec::from);
            segments
                .flat_map(|segment| stem(segment).into_iter().chain([segment.clone()]))
                .collect()
        }
        _ if paths.next().is_none() => Vec::new(),
        IdSource::Query(name) => request.query(name).map(|(_, id)| id).collect(),
        IdSource::Header(name) => request.headers.alike(name).map(|(_, id)| id.into()).collect(),
        IdSource::Protobuf(_) => Vec::new(),
    };
    written.into_iter().filter_map(|id| rule.id.parse(&id))
}

pub fn id_in_message(rule: &LookupRule, body: &[u8]) -> Option<String> {
    let IdSource::Protobuf(field) = &rule.from else { return None };
    match protobuf::find(grpc::first_message(body)?, field.field_numbers())? {
        protobuf::Value::Varint(number) if rule.id == IdKind::Integer => {
            Some((number as i64).to_string())
        }
        protobuf::Value::Bytes(written) => rule.id.parse(written),
        _ => None,
    }
}

/// The cached documents that a write may change: the one at its path, or above it.
pub fn written_documents<'c>(
    config: &'c Policy,
    request: &Request,
) -> Vec<(&'c LookupRule, String)> {
    let rules = config.lookups.iter().filter(|rule| rule.caches() && request.is_write());
    let written = rules.flat_map(|rule| ids_in_head(rule, request).map(move |id| (rule, id)));
    let mut written: Vec<_> = written.collect();
    written.sort_by(|a, b| (a.0.collection(), &a.1).cmp(&(b.0.collection(), &b.1)));
    written.dedup_by(|a, b| (a.0.collection(), &a.1) == (b.0.collection(), &b.1));
    written
}

/// The value, if there is just one and its name was exact.
fn only<T>(mut copies: impl Iterator<Item = (bool, T)>) -> Option<T> {
    copies.next().filter(|(is_exact, _)| *is_exact && copies.next().is_none()).map(|it| it.1)
}
