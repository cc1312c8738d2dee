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
    if request.is_grpc() || text.iter().take(4).any(|&byte| byte == 0) {
        return Err(Reason::MalformedTag);
    }
    let is_json =
        matches!(text.first(), Some(b'{' | b'[')) || request.headers.is_json() && !text.is_empty();
    let mut copies = if is_json { in_json(text, pointer)? } else { Copies::new() };

    // As in `user[name]`.
    let name = pointer.steps().iter().cloned().reduce(|name, step| name + "[" + &step + "]");
    let name = name.unwrap_or_default();
    if request.headers.media_type().starts_with("multipart/") {
        let content_type = request.headers.get("content-type").unwrap_or_default();
        let parts = multipart::parts(content_type, body).ok_or(Reason::MalformedTag)?;
        let fields = parts.iter().map(|part| (part.name.into(), part.content.into()));
        copies.extend(values_named(fields, &name));
    } else if !request.headers.is_json() {
        copies.extend(values_named(form_fields(body), &name));
    }
    // Rails, PHP and servlets take a parameter from the query too.
    copies.extend(request.query(&name).map(|(_, value)| (false, value)));
    Ok(copies)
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
