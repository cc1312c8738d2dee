//! Content codings: decoding gzip and deflate, and what a client accepts.

use std::io::Read;

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use super::{Answer, Headers, split_unquoted};
use crate::config::Size;

#[derive(Debug, PartialEq, Eq)]
pub enum Decoded {
    Bytes(Vec<u8>),
    TooLarge,
    /// It has no coding, has one that is not known here, or is corrupt.
    Undecoded,
}

/// `None` for none.
pub fn coding(headers: &Headers) -> Option<Vec<u8>> {
    let codings: Vec<_> = headers.members("content-encoding").collect();
    match codings.join(&b',').to_ascii_lowercase() {
        coding if matches!(&coding[..], b"" | b"identity") => None,
        coding if coding == b"x-gzip" => Some(b"gzip".to_vec()),
        coding => Some(coding),
    }
}

/// Stops at `max` bytes, so that a small body cannot take much memory or time.
pub fn decode(headers: &Headers, body: &[u8], max: usize) -> Decoded {
    let decoder: &mut dyn Read = match coding(headers).as_deref() {
        Some(b"gzip") => &mut MultiGzDecoder::new(body),
        Some(b"deflate") => &mut ZlibDecoder::new(body),
        _ => return Decoded::Undecoded,
    };
    let mut bytes = Vec::new();
    match decoder.take(max as u64 + 1).read_to_end(&mut bytes) {
        Ok(length) if length > max => Decoded::TooLarge,
        Ok(_) => Decoded::Bytes(bytes),
        Err(_) => Decoded::Undecoded,
    }
}

/// The answer in a coding that the client accepts. `None` if there is none.
pub fn readable(mut answer: Answer, request: &Headers) -> Option<Answer> {
    let Some(coding) = coding(&answer.headers).filter(|_| !answer.body.is_empty()) else {
        return Some(answer);
    };
    let has_accept_encoding = request.has("accept-encoding");
    if has_accept_encoding && accepts(request, &coding) {
        return Some(answer);
    }
    match decode(&answer.headers, &answer.body, Size::MAX_BODY.0) {
        Decoded::Bytes(body) => {
            answer.headers.remove("content-encoding");
            answer.replace_body(body);
            Some(answer)
        }
        _ => (!has_accept_encoding).then_some(answer),
    }
}

/// An `Accept-Encoding` with only the codings that can be read here. `None` if it has no other.
pub fn readable_codings(request: &Headers) -> Option<Vec<u8>> {
    const READABLE: [&[u8]; 3] = [b"gzip", b"deflate", b"identity"];
    let is_readable = |member: &[u8]| {
        let mut parts = split_unquoted(member, b';');
        let name = parts.next().unwrap_or_default();
        // Some applications look for `br` anywhere in the header.
        let is_weight = |part: &[u8]| part.iter().all(|byte| b"q=.0123456789".contains(byte));
        READABLE.iter().any(|known| name.eq_ignore_ascii_case(known)) && parts.all(is_weight)
    };
    if request.members("accept-encoding").all(is_readable) {
        return None;
    }
    let accepted = READABLE.into_iter().filter(|it| *it == b"identity" || accepts(request, it));
    Some(Vec::from_iter(accepted).join(&b", "[..]))
}

fn accepts(request: &Headers, coding: &[u8]) -> bool {
    let is_wanted = |name: &[u8]| {
        request.members("accept-encoding").find_map(|member| {
            let mut parts = split_unquoted(member, b';');
            parts.next().filter(|first| first.eq_ignore_ascii_case(name))?;
            Some(parts.next().is_none_or(|weight| weight.iter().any(|c| matches!(c, b'1'..=b'9'))))
        })
    };
    is_wanted(coding).or_else(|| is_wanted(b"*")) == Some(true)
}
