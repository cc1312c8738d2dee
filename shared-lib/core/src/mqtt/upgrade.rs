//! The HTTP exchange that turns a TCP connection into a WebSocket (RFC 6455, section 4).

use httparse::{EMPTY_HEADER, Header, Request, Response, Status};

use super::Malformed;

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const NOT_OPENED: Malformed = Malformed::Packet("the broker has not opened its WebSocket");

/// No CONNECT begins with this byte.
pub fn may_be_request(first_bytes: &[u8]) -> bool {
    first_bytes.starts_with(b"G")
}

/// Once all of the client's request is in `bytes`, takes it out, and gives it as the broker is to get it.
pub fn take_request(bytes: &mut Vec<u8>) -> Result<Option<Vec<u8>>, Malformed> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let Some(length) = measure(bytes, Malformed::NotMqtt, |head| request.parse(head))? else {
        return Ok(None);
    };
    let is = |header: &Header, name: &str| header.name.eq_ignore_ascii_case(name);
    let upgrades = |it: &Header| is(it, "upgrade") && it.value.eq_ignore_ascii_case(b"websocket");
    // The broker would take frames for the body, and then a payload for frames.
    let has_body =
        |it: &Header| is(it, "transfer-encoding") || is(it, "content-length") && it.value != b"0";
    let Request { method: Some("GET"), path: Some(path), version: Some(1), headers } = request
    else {
        return Err(Malformed::NotMqtt);
    };
    if !headers.iter().any(upgrades) || headers.iter().any(has_body) {
        return Err(Malformed::NotMqtt);
    }
    let mut head = ["GET ", path, " HTTP/1.1\r\n"].concat().into_bytes();
    // Compression would hide the packets.
    for header in headers.iter().filter(|it| !is(it, "sec-websocket-extensions")) {
        head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    bytes.drain(..length);
    Ok(Some(head))
}

/// The length of the broker's response, once all of it is in `bytes`.
pub fn response_length(bytes: &[u8]) -> Result<Option<usize>, Malformed> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut response = Response::new(&mut headers);
    let length = measure(bytes, NOT_OPENED, |head| response.parse(head))?;
    (length.is_none() || response.code == Some(101)).then_some(length).ok_or(NOT_OPENED)
}

/// The length of a head, once it is whole. One that is malformed or too long is the `fault`.
fn measure<'b>(
    bytes: &'b [u8],
    fault: Malformed,
    parse: impl FnOnce(&'b [u8]) -> httparse::Result<usize>,
) -> Result<Option<usize>, Malformed> {
    match parse(bytes.get(..MAX_HEAD_BYTES).unwrap_or(bytes)) {
        Ok(Status::Complete(length)) => Ok(Some(length)),
        Ok(Status::Partial) if bytes.len() < MAX_HEAD_BYTES => Ok(None),
        Ok(Status::Partial) | Err(_) => Err(fault),
    }
}
