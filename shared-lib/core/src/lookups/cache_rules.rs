//! What a shared cache may keep and serve, and for how long (RFC 9111).

use std::time::{Duration, UNIX_EPOCH};

use serde_json::Value;

use crate::{
    http::{Answer, Headers, Request, names, split_at},
    time::WallTime,
};

/// The last two headers are meant only for shared caches.
const CONTROLS: [&str; 3] = ["cache-control", "cdn-cache-control", "surrogate-control"];

/// Why an answer is not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotKept {
    /// Neither the application nor the rule says that it is the same for everybody.
    NotPublic,
    Uncacheable,
}

/// The values of a directive, each 0 unless it is a valid number.
fn directive<'h>(
    headers: &'h Headers,
    names: &'h [&str],
    wanted: &'h str,
) -> impl Iterator<Item = u64> {
    let members = names.iter().flat_map(|name| headers.members(name));
    members.map(|member| split_at(member, b'=')).filter_map(|(name, value)| {
        let seconds = || str::from_utf8(value).ok()?.trim_matches('"').parse().ok();
        let is_it = name.trim_ascii().eq_ignore_ascii_case(wanted.as_bytes());
        is_it.then(|| seconds().unwrap_or(0))
    })
}

fn has_any(headers: &Headers, names: &[&str], directives: &[&str]) -> bool {
    directives.iter().any(|wanted| directive(headers, names, wanted).next().is_some())
}

fn date(headers: &Headers, name: &str) -> Option<u64> {
    let date = httpdate::parse_http_date(headers.text(name)?).ok()?;
    Some(date.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

/// In seconds. Of several the greatest counts, and one that is no number means stale.
pub fn age(headers: &Headers) -> u64 {
    let seconds = |text: &[u8]| str::from_utf8(text).ok()?.parse().ok();
    headers.members("age").map(|text| seconds(text).unwrap_or(u64::MAX)).max().unwrap_or(0)
}

/// Whether the cache is about this kind of request at all. Envoy would turn a hit for anything that
/// looks like gRPC into a status.
pub fn covers(request: &Request) -> bool {
    matches!(request.method(), "GET" | "HEAD") && !request.is_write() && !request.is_grpc()
}

/// Whether a header repeats something from the request's metadata, as one that the route makes from
/// a JWT claim does. The application cannot have meant that when it called its answer public.
pub fn names_its_reader(answer: &Answer, metadata: &Value) -> bool {
    let is_in_a_header = |text: &str| {
        let own = answer.headers.iter().filter(|(name, _)| !names::describes_document(name));
        own.map(|(_, value)| value).any(|value| {
            let mut words = value.split(|byte| b" ,;=:/\"".contains(byte));
            value == text.as_bytes() || words.any(|word| word == text.as_bytes())
        })
    };
    match metadata {
        Value::String(text) => !text.is_empty() && is_in_a_header(text),
        // A 0 or a 1 in a header is probably a coincidence.
        Value::Number(number) => {
            number.as_f64().is_some_and(|n| n > 1.0 && is_in_a_header(&n.to_string()))
        }
        Value::Array(items) => items.iter().any(|item| names_its_reader(answer, item)),
        Value::Object(fields) => (fields.iter()).any(|(name, value)| {
            !matches!(&**name, "iss" | "aud") && names_its_reader(answer, value)
        }),
        Value::Null | Value::Bool(_) => false,
    }
}

/// Whether the request must go to the application, and its answer must not be kept. A body is no
/// part of the cache's key, and an application may read it.
pub fn bypasses(request: &Request) -> bool {
    let headers = &request.headers;
    request.has_body
        || ["range", "if-match", "if-unmodified-since"].iter().any(|name| headers.has(name))
        || has_any(headers, &["cache-control", "pragma"], &["no-cache", "no-store"])
}

/// Whether an answer of this age is young enough for the request.
pub fn accepts_age(request: &Request, seconds: u64) -> bool {
    directive(&request.headers, &["cache-control"], "max-age").all(|max| seconds < max)
}

/// How long an answer may be shared, up to `max`. With `public`, it need not be marked so.
pub fn lifetime(
    answer: &Answer,
    public: bool,
    max: Duration,
    now: WallTime,
) -> Result<Duration, NotKept> {
    let headers = &answer.headers;
    if headers.has("set-cookie")
        || has_any(headers, &CONTROLS, &["no-store", "no-cache", "private"])
        || !headers.has("cache-control") && has_any(headers, &["pragma"], &["no-cache"])
    {
        return Err(NotKept::Uncacheable);
    }
    if !public && !has_any(headers, &CONTROLS, &["public", "s-maxage"]) {
        return Err(NotKept::NotPublic);
    }

    let stated = CONTROLS.chunks(1).filter_map(|name| {
        let least = |wanted| directive(headers, name, wanted).min();
        least("s-maxage").or_else(|| least("max-age"))
    });
    let by_expires = headers.has("expires").then(|| {
        let sent = date(headers, "date").unwrap_or(now.unix_seconds());
        date(headers, "expires").unwrap_or(0).saturating_sub(sent)
    });
    let left = (stated.min().or(by_expires))
        .map_or(max, |seconds| Duration::from_secs(seconds.saturating_sub(age(headers))).min(max));
    Some(left).filter(|left| !left.is_zero()).ok_or(NotKept::Uncacheable)
}

/// The cached answer, or 304 if the client has it already.
pub fn conditional(request: &Request, mut answer: Answer) -> Answer {
    let opaque = |tag: &'_ [u8]| tag.trim_prefix(b"W/").to_vec();
    let (asked, held) = (&request.headers, &answer.headers);
    let unchanged = if asked.has("if-none-match") {
        let own = held.get("etag").map(opaque);
        asked.members("if-none-match").any(|tag| tag == b"*" || Some(opaque(tag)) == own)
    } else {
        let dates = date(asked, "if-modified-since").zip(date(held, "last-modified"));
        dates.is_some_and(|(since, modified)| modified <= since)
    };
    if unchanged && answer.status == 200 {
        (answer.status, answer.body) = (304, Vec::new());
        let of_the_body = ["content-type", "content-encoding", "content-language"];
        answer.headers.retain(|name| !of_the_body.contains(&name));
    }
    answer
}
