//! A tag's value, and how surely the application will read the same.

use std::net::IpAddr;

use ipnet::IpNet;
use percent_encoding::percent_decode;
use serde_json::Value as Json;

use crate::{
    fit::Fit,
    http::{Pattern, Request, split_at, without_format},
    refusal::Reason,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    Plain,
    /// It came under a name or a path that only some applications take for the tag's own.
    Respelled,
    /// A verified list, with its members.
    List(Vec<Vec<u8>>),
    /// The request gives these different values, and the application may take any. With none, it
    /// may take anything.
    Conflicting(Vec<Vec<u8>>),
    /// It is in a body that cannot be read, and may be anything.
    Unreadable(Reason),
}

#[derive(Clone, Debug)]
pub(super) struct Value {
    pub bytes: Vec<u8>,
    pub form: Form,
    /// What limits count in place of `bytes`, where many spellings are one client.
    pub counted: Option<Vec<u8>>,
}

impl Value {
    pub fn plain(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), form: Form::Plain, counted: None }
    }

    pub fn conflicting(copies: Vec<Vec<u8>>) -> Self {
        let bytes = if copies.is_empty() { b"?".to_vec() } else { copies.join(&b',') };
        Self { bytes, form: Form::Conflicting(copies), counted: None }
    }

    pub fn unreadable(reason: Reason) -> Self {
        Self { form: Form::Unreadable(reason), ..Self::plain("?") }
    }

    /// Frameworks answer HEAD by running GET.
    pub fn of_method(request: &Request) -> Self {
        let method = request.method().to_ascii_uppercase();
        Self { counted: (method == "HEAD").then(|| "GET".into()), ..Self::plain(method) }
    }

    /// Spellings that some application routes alike are counted as one.
    pub fn of_whole_path(request: &Request) -> Self {
        let written = |path: &[Vec<u8>]| [&b"/"[..], &path.join(&b'/')].concat();
        let first = written(request.path.readings().next().unwrap_or_default());
        if request.path.is_unreadable() || request.path.readings().any(|it| written(it) != first) {
            return Self::conflicting(Vec::new());
        }
        let folded = String::from_utf8_lossy(&first).to_lowercase().into_bytes();
        let counted = without_format(&folded).unwrap_or(&folded).into();
        Self { counted: Some(counted), ..Self::plain(first) }
    }

    /// Each copy comes with whether its name was exact.
    pub fn of_copies(mut copies: impl Iterator<Item = (bool, impl Into<Vec<u8>>)>) -> Option<Self> {
        let (mut is_exact, first) = copies.next()?;
        let (first, mut others) = (first.into(), Vec::new());
        for (exact, copy) in copies {
            is_exact |= exact;
            others.extend(Some(copy.into()).filter(|copy| *copy != first));
        }
        Some(match (others.is_empty(), is_exact) {
            (true, true) => Self::plain(first),
            (true, false) => Self { form: Form::Respelled, ..Self::plain(first) },
            (false, _) => Self::conflicting([vec![first], others].concat()),
        })
    }

    pub fn of_header(request: &Request, name: &str) -> Option<Self> {
        let value = Self::of_copies(request.headers.alike(name))?;
        Some(match name {
            ":authority" => Self { counted: Some(request.host().into()), ..value },
            "authorization" if value.form == Form::Plain => Self::of_authorization(value.bytes),
            _ => value,
        })
    }

    /// A scheme has any case, and any number of spaces after it.
    fn of_authorization(written: Vec<u8>) -> Self {
        let Some(space) = written.iter().position(u8::is_ascii_whitespace) else {
            return Self::plain(written);
        };
        let (scheme, secret) = written.split_at(space);
        let (mut usual, secret) = (scheme.to_ascii_lowercase(), secret.trim_ascii());
        usual.iter_mut().take(1).for_each(u8::make_ascii_uppercase);
        let is_one_token = matches!(&usual[..], b"Bearer" | b"Basic");
        if is_one_token && secret.iter().any(|byte| matches!(byte, b' ' | b'\t' | b',')) {
            // Envoy joins two Authorization headers into one.
            return Self::conflicting(Vec::new());
        }
        let counted = [&usual[..], b" ", secret].concat();
        let bytes = if is_one_token { counted.clone() } else { [scheme, b" ", secret].concat() };
        Self { counted: Some(counted), ..Self::plain(bytes) }
    }

    pub fn of_cookie(request: &Request, name: &str) -> Option<Self> {
        let alike = request.cookies().filter(|(own, _)| own.eq_ignore_ascii_case(name.as_bytes()));
        Self::of_copies(alike.map(|(own, value)| {
            let unquoted = value.strip_circumfix(b"\"", b"\"");
            let unescaped = unquoted.map(without_backslashes);
            let value: Vec<u8> = percent_decode(unescaped.as_deref().unwrap_or(value)).collect();
            (own == name.as_bytes(), value)
        }))
    }

    /// `d1;v=2` is `d1`: readings that differ only in what follows the value do not conflict.
    pub fn of_path(request: &Request, pattern: &Pattern, place: usize) -> Option<Self> {
        if request.path.is_unreadable() {
            return Some(Self::conflicting(Vec::new()));
        }
        let values = || pattern.readings(&request.path).filter_map(|path| path.get(place));
        let shortest = values().min_by_key(|value| value.len())?;
        let is_exact = request.path.readings().all(|path| pattern.fit(path) == Fit::Surely)
            && values().all(|value| value == shortest);
        let value =
            Self::of_copies(values().map(|value| match value.strip_prefix(&shortest[..]) {
                Some([b';' | b'/' | b'\\' | b'#', ..]) => (is_exact, &shortest[..]),
                _ => (is_exact, &value[..]),
            }))?;
        Some(Self { counted: without_format(&value.bytes).map(Vec::from), ..value })
    }

    /// A subscriber has a whole range of IPv6 addresses.
    pub fn of_address(written: Vec<u8>, ipv6_prefix: u8) -> Self {
        let address = || str::from_utf8(split_at(&written, b'%').0).ok()?.parse::<IpAddr>().ok();
        match written.contains(&b':').then(address).flatten().map(|ip| ip.to_canonical()) {
            Some(ip @ IpAddr::V6(_)) if ipv6_prefix < 128 => {
                let range = IpNet::new(ip, ipv6_prefix).ok().map(|range| range.trunc().to_string());
                Self { counted: range.map(Vec::from), ..Self::plain(ip.to_string()) }
            }
            Some(ip) => Self::plain(ip.to_string()),
            None => Self::plain(written),
        }
    }

    /// `None` for null, an object, or a number that Envoy has already rounded.
    pub fn of_json(json: Json) -> Option<Self> {
        let Json::Array(items) = json else { return scalar(json).map(Self::plain) };
        let bytes = list_identity(&items)?;
        let members = items.into_iter().map(scalar).collect::<Option<Vec<_>>>()?;
        (!members.is_empty()).then(|| Self { form: Form::List(members), ..Self::plain(bytes) })
    }
}

/// Python reads `\141` and `\a` in a quoted cookie as `a`.
fn without_backslashes(mut rest: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let byte;
        (byte, rest) = match rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
    }
}

pub(super) fn scalar(json: Json) -> Option<Vec<u8>> {
    match json {
        Json::String(text) => Some(text.into()),
        Json::Bool(flag) => Some(flag.to_string().into()),
        // From 2^53 on, a double no longer tells one user from the next.
        Json::Number(number) => {
            number.as_f64().filter(|n| n.abs() < 2_f64.powi(53)).map(|n| n.to_string().into())
        }
        Json::Null | Json::Array(_) | Json::Object(_) => None,
    }
}

/// Stored keys were made from a list as Envoy serialises it: a count, two lengths for each member,
/// and then each member with two NULs.
fn list_identity(items: &[Json]) -> Option<Vec<u8>> {
    let raw = |item: &Json| match item {
        Json::String(text) => Some(text.clone().into_bytes()),
        Json::Bool(flag) => Some(vec![u8::from(*flag)]),
        other => other.as_f64().map(|number| number.to_le_bytes().to_vec()),
    };
    let members = items.iter().map(raw).collect::<Option<Vec<_>>>()?;
    let lengths = members.iter().flat_map(|member| [member.len(), 0]);
    let head = [members.len()].into_iter().chain(lengths).flat_map(|n| (n as u32).to_le_bytes());
    Some(head.chain(members.iter().flat_map(|member| [&member[..], b"\0\0"].concat())).collect())
}
