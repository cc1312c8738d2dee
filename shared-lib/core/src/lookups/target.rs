//! Finds the rule and the id that a request is about.

use super::IdKind;
use crate::{
    config::{Config, IdSource, LookupRule},
    http::{Request, grpc, protobuf},
    tags::Tags,
};

pub fn rule_for<'c>(config: &'c Config, request: &Request, tags: &Tags) -> Option<&'c LookupRule> {
    // A PUT to an id that does not exist may be about to create it.
    let reads = matches!(request.method(), "GET" | "HEAD") || request.is_grpc();
    config.lookups.iter().find(|rule| {
        (reads || rule.covers_writes())
            && request.path.readings().all(|path| rule.matches.applies_to(path, request, tags))
    })
}

/// `None` wherever the application might see another id than Weir does.
pub fn id_in_head(rule: &LookupRule, request: &Request) -> Option<String> {
    let written = match &rule.from {
        IdSource::Path(_) if rule.id == IdKind::Text && request.path.is_ambiguous() => None,
        IdSource::Path(name) => request.path.readings().next()?.get(rule.place_of(name)?).cloned(),
        IdSource::Query(name) => only(request.query(name)),
        IdSource::Header(name) => only(request.headers.all(name)).map(Vec::from),
        IdSource::Protobuf(_) => None,
    };
    rule.id.parse(&written?)
}

pub fn id_in_message(rule: &LookupRule, body: &[u8]) -> Option<String> {
    let IdSource::Protobuf(field) = &rule.from else { return None };
    match protobuf::find(grpc::first_message(body)?, field.steps())? {
        protobuf::Value::Varint(number) if rule.id == IdKind::Integer => {
            Some((number as i64).to_string())
        }
        protobuf::Value::Bytes(written) => rule.id.parse(written),
        _ => None,
    }
}

/// The cached documents that a write may change: the one at its path, or above it.
pub fn written_documents<'c>(
    config: &'c Config,
    request: &Request,
) -> Vec<(&'c LookupRule, String)> {
    let mut written = Vec::new();
    for rule in config.lookups.iter().filter(|rule| rule.caches() && request.is_write()) {
        let below = |path: &&[Vec<u8>]| rule.matches.path.as_ref().is_none_or(|p| p.begins(path));
        for path in request.path.readings().filter(below) {
            let id = match &rule.from {
                IdSource::Path(name) => {
                    rule.place_of(name).and_then(|at| rule.id.parse(path.get(at)?))
                }
                _ => id_in_head(rule, request),
            };
            written.extend(id.map(|id| (rule, id)));
        }
    }
    written
}

fn only<T>(mut values: impl Iterator<Item = T>) -> Option<T> {
    values.next().filter(|_| values.next().is_none())
}
