//! A request's head.

use percent_encoding::percent_decode;

use super::{Headers, Path};

/// A name and a value from a query or a form, unescaped.
pub type Field = (Vec<u8>, Vec<u8>);

#[derive(Clone, Debug)]
pub struct Request {
    /// With the pseudo-headers `:method`, `:authority` and `:path`.
    pub headers: Headers,
    pub path: Path,
}

impl Request {
    pub fn new(headers: Headers) -> Self {
        Self { path: Path::of_target(headers.get(":path").unwrap_or_default()), headers }
    }

    pub fn method(&self) -> &str {
        self.headers.text(":method").unwrap_or_default()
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

    pub fn query(&self, name: &str) -> impl Iterator<Item = Vec<u8>> {
        let fields = form_fields(self.raw_query());
        fields.filter_map(move |(other, value)| (other == name.as_bytes()).then_some(value))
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

    pub fn is_write(&self) -> bool {
        !matches!(self.method(), "GET" | "HEAD" | "OPTIONS" | "TRACE")
    }
}

fn split_target(headers: &Headers) -> (&[u8], &[u8]) {
    split_at(headers.get(":path").unwrap_or_default(), b'?')
}

fn split_at(bytes: &[u8], separator: u8) -> (&[u8], &[u8]) {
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
