//! A request's head.

use percent_encoding::percent_decode;

use super::{Headers, Path, names::METHOD_OVERRIDES};
use crate::fit::Fit;

/// A name and a value from a query or a form, unescaped.
pub type Field = (Vec<u8>, Vec<u8>);

#[derive(Clone, Debug)]
pub struct Request {
    /// With the pseudo-headers `:method`, `:authority` and `:path`.
    pub headers: Headers,
    pub path: Path,
    pub has_body: bool,
}

impl Request {
    pub fn new(headers: Headers, has_body: bool) -> Self {
        let path = Path::of_target(headers.get(":path").unwrap_or_default());
        Self { path, headers, has_body }
    }

    pub fn method(&self) -> &str {
        self.headers.text(":method").unwrap_or_default()
    }

    /// Frameworks answer HEAD by running GET, and some let a header name the method.
    pub fn fit_method(&self, wanted: &str) -> Fit {
        let readings = [self.method().as_bytes()].into_iter().chain(self.method_overrides());
        Fit::agreed(readings.map(|method| {
            Fit::of(method.eq_ignore_ascii_case(wanted.as_bytes()), || {
                method.eq_ignore_ascii_case(b"HEAD") && wanted.eq_ignore_ascii_case("GET")
            })
        }))
    }

    fn method_overrides(&self) -> impl Iterator<Item = &[u8]> {
        METHOD_OVERRIDES.iter().flat_map(|name| self.headers.alike(name)).map(|(_, method)| method)
    }

    /// In lower case, without a port or a final dot.
    pub fn host(&self) -> String {
        let authority = self.headers.text(":authority").unwrap_or_default();
        let host = match authority.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => host,
            _ => authority,
        };
        host.trim_end_matches('.').to_ascii_lowercase()
    }

    pub fn raw_path(&self) -> &[u8] {
        split_target(&self.headers).0
    }

    pub fn raw_query(&self) -> &[u8] {
        split_target(&self.headers).1
    }

    pub fn query(&self, name: &str) -> impl Iterator<Item = (bool, Vec<u8>)> {
        values_named(form_fields(self.raw_query()), name)
    }

    /// Each cookie's name and value, as they were written.
    pub fn cookies(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let pairs = self.headers.all("cookie").flat_map(|line| line.split(|&byte| byte == b';'));
        let pairs = pairs.filter(|pair| !pair.trim_ascii().is_empty());
        pairs
            .map(|pair| split_at(pair, b'='))
            .map(|(n, value)| (n.trim_ascii(), value.trim_ascii()))
    }

    /// The place from which headers were added by Envoy's filters. Headers keep their order, and
    /// before any filter runs Envoy appends those of these that the client did not send.
    ///
    /// Source: `ConnectionManagerUtility::mutateRequestHeaders` in Envoy.
    pub fn first_header_from_filters(&self) -> usize {
        const ENVOYS_OWN: [&str; 5] = [
            "x-envoy-external-address",
            "x-envoy-internal",
            "x-forwarded-for",
            "x-forwarded-proto",
            "x-request-id",
        ];
        let own =
            self.headers.iter().enumerate().filter(|(_, (name, _))| ENVOYS_OWN.contains(name));
        own.last().map_or(usize::MAX, |(place, _)| place + 1)
    }

    pub fn is_grpc(&self) -> bool {
        let rest =
            self.headers.get("content-type").and_then(|t| t.strip_prefix(b"application/grpc"));
        matches!(rest, Some([] | [b'+', ..]))
    }

    /// A WebSocket or another tunnel, which has no body to compare and no answer to store.
    pub fn is_tunnel(&self) -> bool {
        self.method() == "CONNECT" || self.method() == "GET" && self.headers.has("upgrade")
    }

    pub fn is_websocket(&self) -> bool {
        self.headers.members("upgrade").any(|name| name.eq_ignore_ascii_case(b"websocket"))
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.method(), "GET" | "HEAD" | "OPTIONS" | "TRACE")
            || self.method_overrides().next().is_some()
    }

    /// A browser's CORS preflight, which cannot carry the credentials of the request that follows.
    pub fn is_preflight(&self) -> bool {
        self.fit_method("OPTIONS") == Fit::Surely
            && !self.has_body
            && self.headers.has("origin")
            && self.headers.has("access-control-request-method")
    }
}

fn split_target(headers: &Headers) -> (&[u8], &[u8]) {
    split_at(headers.get(":path").unwrap_or_default(), b'?')
}

/// What comes before and after the first separator.
pub fn split_at(bytes: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let mut halves = bytes.splitn(2, |&byte| byte == separator);
    (halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
}

/// Yields bytes, not text: a lossy decoding would make different values equal.
pub fn form_fields(encoded: &[u8]) -> impl Iterator<Item = Field> {
    let decode = |piece: &[u8]| {
        let spaced: Vec<u8> = piece.iter().map(|&b| if b == b'+' { b' ' } else { b }).collect();
        percent_decode(&spaced).collect()
    };
    encoded.split(|&byte| byte == b'&').filter(|field| !field.is_empty()).map(move |field| {
        let (name, value) = split_at(field, b'=');
        (decode(name), decode(value))
    })
}

/// The values of a parameter, each with whether its name was exact. ASP.NET ignores a name's
/// case, PHP reads `.` as `_`, and many read `name[]` as `name`.
pub fn values_named(
    fields: impl Iterator<Item = Field>,
    name: &str,
) -> impl Iterator<Item = (bool, Vec<u8>)> {
    let folded = |name: &[u8]| -> Vec<u8> {
        let fold = |byte: &u8| if *byte == b'.' { b'_' } else { byte.to_ascii_lowercase() };
        name.trim_ascii().iter().map(fold).collect()
    };
    let wanted = folded(name.as_bytes());
    fields.filter_map(move |(other, value)| {
        let is_exact = other == name.as_bytes();
        let is_alike = || {
            let other = folded(&other);
            matches!(other.strip_prefix(&wanted[..]), Some([] | [b'[', b']' | b'0'..=b'9', ..]))
        };
        (is_exact || is_alike()).then_some((is_exact, value))
    })
}
