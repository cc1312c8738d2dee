//! Carries a request's key and fingerprint upstream, for tracing.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::Identity;
use crate::http::Headers;

const FINGERPRINT_HEADER: &str = "x-weir-fingerprint";
const BAGGAGE_MEMBER: &str = "idempotency-key";

/// Baggage has no quoted strings, so a quote must not hide a member.
fn members(headers: &Headers) -> impl Iterator<Item = &[u8]> {
    let members = headers.all("baggage").flat_map(|line| line.split(|&byte| byte == b','));
    members.map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

fn is_ours(member: &[u8]) -> bool {
    let name = member.split(|&byte| byte == b'=').next().unwrap_or_default();
    name.trim_ascii().eq_ignore_ascii_case(BAGGAGE_MEMBER.as_bytes())
}

pub fn is_in(headers: &Headers) -> bool {
    headers.alike(FINGERPRINT_HEADER).next().is_some() || members(headers).any(is_ours)
}

/// Removes a client's own copies, so that the application can trust what it finds.
pub fn remove(headers: &mut Headers) {
    headers.remove_alike(FINGERPRINT_HEADER);
    if members(headers).any(is_ours) {
        let others: Vec<_> = members(headers).filter(|member| !is_ours(member)).collect();
        match others.join(&b',') {
            baggage if baggage.is_empty() => headers.remove("baggage"),
            baggage => headers.set("baggage", baggage),
        }
    }
}

pub fn add(headers: &mut Headers, identity: &Identity) {
    const ESCAPED: &AsciiSet =
        &CONTROLS.add(b' ').add(b'"').add(b',').add(b';').add(b'\\').add(b'%').add(b'+');
    let key = identity.written_key.clone().unwrap_or_else(|| identity.key.to_string());
    let member = format!("{BAGGAGE_MEMBER}={}", utf8_percent_encode(&key, ESCAPED));
    let members: Vec<_> = members(headers).chain([member.as_bytes()]).collect();
    headers.set("baggage", members.join(&b','));
    headers.add(FINGERPRINT_HEADER, identity.fingerprint.to_string());
}
