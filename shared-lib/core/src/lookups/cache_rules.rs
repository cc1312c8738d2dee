//! What a shared cache may keep, for how long, and for whom (RFC 9111).

use std::{collections::BTreeSet, time::UNIX_EPOCH};

use crate::{
    Micros, SECOND,
    config::Config,
    digest::{Digest, Hasher, ShortDigest},
    http::{Answer, Headers, Request, form_fields, names_a_credential},
    tags::Proxy,
};

/// The most request headers that a rule's answers may vary by.
const MAX_VARY: usize = 8;

/// `Some(None)` for a `Cache-Control` directive that has no valid number.
fn directive(headers: &Headers, wanted: &str) -> Option<Option<u64>> {
    headers.members("cache-control").find_map(|member| {
        let text = String::from_utf8_lossy(member);
        let (name, value) = text.split_once('=').unwrap_or((&text, ""));
        name.trim().eq_ignore_ascii_case(wanted).then(|| value.trim_matches('"').parse().ok())
    })
}

fn has_any(headers: &Headers, directives: &[&str]) -> bool {
    directives.iter().any(|name| directive(headers, name).is_some())
}

/// Whether the request must go to the application, whatever is cached.
pub fn bypasses(request: &Request) -> bool {
    request.headers.has("range") || has_any(&request.headers, &["no-cache", "no-store"])
}

/// Whether an answer of this age is young enough for the request.
pub fn accepts_age(request: &Request, seconds: u64) -> bool {
    directive(&request.headers, "max-age").flatten().is_none_or(|most| seconds < most)
}

/// A digest of whatever in the request may say who is asking; `None` if it is anonymous. This is
/// stricter than the RFC, which counts only `Authorization`.
pub fn credential(request: &Request, proxy: &impl Proxy) -> Option<Digest> {
    let headers = request.headers.iter().filter(|(name, _)| names_a_credential(name));
    let mut parts: Vec<Vec<u8>> =
        headers.flat_map(|(name, value)| [name.into(), value.into()]).collect();
    parts.extend(proxy.principal());
    let in_query = form_fields(request.raw_query()).filter(|(name, _)| {
        names_a_credential(&String::from_utf8_lossy(name).to_ascii_lowercase())
    });
    parts.extend(in_query.flat_map(|(name, value)| [name, value]));
    (!parts.is_empty()).then(|| Hasher::new("cache credential").list(parts).finish())
}

/// How long a document may be shared, up to `most`.
pub fn lifetime(
    answer: &Answer,
    has_credential: bool,
    most: Micros,
    now: Micros,
) -> Option<Micros> {
    let headers = &answer.headers;
    let shareable = answer.status == 200
        && headers.is_json()
        && !headers.has("set-cookie")
        && !has_any(headers, &["no-store", "no-cache", "private"])
        && (!has_credential || has_any(headers, &["public", "s-maxage", "must-revalidate"]));
    let epoch_seconds = |name: &str| {
        let date = httpdate::parse_http_date(headers.text(name)?).ok()?;
        Some(date.duration_since(UNIX_EPOCH).ok()?.as_secs())
    };
    let by_expires = headers.has("expires").then(|| {
        epoch_seconds("expires")?.checked_sub(epoch_seconds("date").unwrap_or(now / SECOND))
    });
    let stated = directive(headers, "s-maxage").or(directive(headers, "max-age")).or(by_expires);
    let left = stated.map_or(most, |seconds| {
        let age = headers.number("age").unwrap_or(0);
        seconds.unwrap_or(0).saturating_sub(age).saturating_mul(SECOND).min(most)
    });
    (shareable && left > 0).then_some(left)
}

/// Whether a 404 may be kept for the credential that got it.
pub fn may_remember_missing(answer: &Answer) -> bool {
    answer.status == 404
        && !answer.headers.has("set-cookie")
        && !has_any(&answer.headers, &["no-store", "no-cache"])
}

/// The request headers that a rule's answers have been seen to vary by.
///
/// A variant is a digest of these names with their values, and an answer is stored only under one
/// that covers its `Vary`. So proxies that know different names miss, but never mismatch.
#[derive(Clone, Debug)]
pub struct Vary {
    names: BTreeSet<String>,
    most: usize,
}

impl Vary {
    /// It starts with the headers in which proxies say who is calling. Clients never send those, so
    /// an application that answers by them seldom lists them.
    pub fn new(config: &Config) -> Self {
        let forwarded = config.tags.values().filter_map(|tag| tag.forward.as_deref());
        let names: BTreeSet<_> =
            forwarded.chain(["x-forwarded-client-cert"]).map(str::to_owned).collect();
        Self { most: names.len() + MAX_VARY, names }
    }

    /// Says whether the answer can be cached under the names that are now known.
    pub fn learn(&mut self, answer: &Answer) -> bool {
        let listed = answer.headers.members("vary");
        let mut names: BTreeSet<_> =
            listed.map(|name| String::from_utf8_lossy(name).to_ascii_lowercase()).collect();
        if answer.headers.has("content-encoding") {
            names.insert("accept-encoding".to_owned());
        }
        let fits = !names.contains("*") && self.names.union(&names).count() <= self.most;
        if fits {
            self.names.append(&mut names);
        }
        fits
    }

    /// `scope` keeps apart what the request's headers do not.
    pub fn variant(&self, request: &Request, scope: &[&[u8]]) -> ShortDigest {
        let target = [":scheme", ":authority", ":path"].into_iter();
        let names = target.chain(self.names.iter().map(String::as_str));
        let start = Hasher::new("variant").list(scope);
        let hasher = names.fold(start, |sum, name| sum.part(name).list(request.headers.all(name)));
        hasher.finish().short()
    }
}
