//! A tag from a field of the body, read in each way that an application might read it.

use serde_json::value::RawValue;

use super::value::{Value, scalar};
use crate::{
    config::Pointer,
    http::{
        Request,
        encoding::{self, Decoded},
        form_fields, multipart, values_named,
    },
    json_scan::{Found, Scanner},
    refusal::Reason,
};

/// Each value, with whether it was under the field's own name.
type Copies = Vec<(bool, Vec<u8>)>;

pub fn value(
    request: &Request,
    body: Result<&[u8], Reason>,
    pointer: &Pointer,
    max_bytes: usize,
) -> Option<Value> {
    let copies = body.and_then(|body| match encoding::decode(&request.headers, body, max_bytes) {
        _ if body.len() > max_bytes => Err(Reason::BodyTooLarge),
        Decoded::TooLarge => Err(Reason::BodyTooLarge),
        // An application that ignores the coding could find a form's field in the coded bytes.
        Decoded::Bytes(_) if !request.headers.is_json() => Err(Reason::MalformedTag),
        Decoded::Bytes(decoded) => copies(request, &decoded, pointer),
        Decoded::Undecoded if encoding::coding(&request.headers).is_some() => {
            Err(Reason::MalformedTag)
        }
        Decoded::Undecoded => copies(request, body, pointer),
    });
    let value = match copies {
        Ok(copies) => Value::of_copies(copies.into_iter())?,
        Err(reason) => return Some(Value::unreadable(reason)),
    };
    // Most log-ins take ` Ann` for `ann`.
    let counted = String::from_utf8_lossy(&value.bytes).trim().to_lowercase().into();
    Some(Value { counted: Some(counted), ..value })
}

/// The content type is the client's to choose, and many applications ignore it.
fn copies(request: &Request, body: &[u8], pointer: &Pointer) -> Result<Copies, Reason> {
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start();
    // In UTF-16 and UTF-32, which some JSON parsers detect, the first character has a NUL.
    let content_type = request.headers.get("content-type").unwrap_or_default();
    if request.is_grpc()
        || !has_plain_charset(content_type)
        || text.iter().take(4).any(|&byte| byte == 0)
    {
        return Err(Reason::MalformedTag);
    }
    let is_json =
        matches!(text.first(), Some(b'{' | b'[')) || request.headers.is_json() && !text.is_empty();
    let mut copies = if is_json { in_json(text, pointer)? } else { Copies::new() };

    // As in `user[name]`.
    let name = pointer.steps().iter().cloned().reduce(|name, step| name + "[" + &step + "]");
    let name = name.unwrap_or_default();
    if request.headers.media_type().starts_with("multipart/") {
        let parts = multipart::parts(content_type, body)
            .filter(|parts| {
                parameters(content_type, b"boundary").count() == 1 && parts.iter().all(is_plain)
            })
            .ok_or(Reason::MalformedTag)?;
        let fields = parts.iter().map(|part| (part.name.into(), part.content.into()));
        copies.extend(values_named(fields, &name));
    } else if !request.headers.is_json() {
        copies.extend(values_named(form_fields(body), &name));
    }
    // Rails, PHP and servlets take a parameter from the query too.
    let is_in_body = !copies.is_empty();
    copies.extend(request.query(&name).map(|(_, value)| (false, value)));
    // Otherwise a field that was hidden from this code would count under any name in the query.
    (is_in_body || copies.is_empty() || text.is_empty())
        .then_some(copies)
        .ok_or(Reason::MalformedTag)
}

/// All that any parser might take for this parameter, even within quotes or as `name*`.
fn parameters<'h>(header: &'h [u8], name: &'h [u8]) -> impl Iterator<Item = &'h [u8]> {
    let pieces = header.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
    pieces.filter(|piece| piece.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name)))
}

fn is_any_of(text: &[u8], words: &[&str]) -> bool {
    let bare = Vec::from_iter(text.iter().copied().filter(|byte| !b"\" ".contains(byte)));
    words.iter().any(|word| bare.eq_ignore_ascii_case(word.as_bytes()))
}

const CHARSETS: [&str; 4] = ["utf-8", "utf8", "us-ascii", "iso-8859-1"];

fn has_plain_charset(content_type: &[u8]) -> bool {
    let value =
        |piece: &[u8]| is_any_of(piece.get("charset=".len()..).unwrap_or_default(), &CHARSETS);
    parameters(content_type, b"charset").all(value)
}

/// Whether every parser gives the part the same name and content.
fn is_plain(part: &multipart::Part) -> bool {
    let values =
        |name: &'static [u8]| part.headers.iter().filter_map(move |line| line.strip_prefix(name));
    let names = values(b"content-disposition:").flat_map(|value| parameters(value, b"name"));
    names.count() == 1
        && !part.name.iter().any(|byte| b"\\\"%".contains(byte))
        && values(b"content-transfer-encoding:")
            .all(|it| is_any_of(it, &["7bit", "8bit", "binary"]))
        && values(b"content-encoding:").count() == 0
        && values(b"content-type:").all(has_plain_charset)
        && (part.name != b"_charset_" || is_any_of(part.content, &CHARSETS))
}

fn in_json(text: &[u8], pointer: &Pointer) -> Result<Copies, Reason> {
    // A lenient parser might find a value in what is no JSON.
    serde_json::from_slice::<&RawValue>(text).map_err(|_| Reason::MalformedTag)?;
    let mut copies = Vec::new();
    Scanner::new(pointer, text.len()).feed(text, &mut |Found { token, is_exact }| {
        let is_integer = !token.is_empty() && token.iter().all(u8::is_ascii_digit);
        let value = match &token[..] {
            b"null" => Some(Vec::new()),
            _ if is_integer => Some(token),
            _ => serde_json::from_slice(&token).ok().and_then(scalar),
        };
        copies.push(value.map(|value| (is_exact, value)).ok_or(Reason::MalformedTag));
    });
    copies.into_iter().collect()
}
