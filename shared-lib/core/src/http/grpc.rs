//! gRPC's framing and statuses, and the mirror call that replays a stored message.

use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use sha2::Sha256;

use super::{Answer, Headers};

/// A reply made inside Envoy cannot carry a gRPC message. So the filter turns a duplicate into a
/// call to this method with the stored answer as its body, and the service sends that answer back.
pub const MIRROR_PATH: &str = "/weir.v1.Replay/Mirror";
pub const MIRROR_NAMESPACE: &str = "x-weir-namespace";
pub const MIRROR_PROOF: &str = "x-weir-proof";

const PREFIX_BYTES: usize = 5;

#[derive(Clone, Copy, Debug)]
pub enum Code {
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    AlreadyExists = 6,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    Unavailable = 14,
}

/// The HTTP status that gRPC's own gateways give for a code.
pub fn http_status(code: usize) -> u16 {
    const STATUSES: [u16; 17] =
        [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
    STATUSES.get(code).copied().unwrap_or(500)
}

/// A trailers-only answer.
pub fn status(code: Code, message: &str) -> Answer {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let headers = Headers::from_iter([
        ("content-type", "application/grpc".to_owned()),
        ("grpc-status", (code as u8).to_string()),
        ("grpc-message", utf8_percent_encode(message, ESCAPED).to_string()),
    ]);
    Answer::new(200, headers, Vec::new())
}

/// The first message with its prefix, once all of it is in `body`.
pub fn first_frame(body: &[u8]) -> Option<&[u8]> {
    let [_compressed, length @ ..] = *body.first_chunk::<PREFIX_BYTES>()?;
    body.get(..(u32::from_be_bytes(length) as usize).checked_add(PREFIX_BYTES)?)
}

/// The first message, unless it is compressed.
pub fn first_message(body: &[u8]) -> Option<&[u8]> {
    first_frame(body).filter(|frame| frame.first() == Some(&0))?.get(PREFIX_BYTES..)
}

/// Shows that a filter made this mirror call. The call follows Envoy's routes and may go astray,
/// so it must not carry the token itself.
pub fn mirror_proof(token: &str, answer: &[u8]) -> String {
    let proof = mirror_mac(token, answer).map(|mac| mac.finalize().into_bytes());
    proof.map_or_default(hex::encode)
}

pub fn is_mirror_proof(token: &str, answer: &[u8], proof: &str) -> bool {
    let given = mirror_mac(token, answer).zip(hex::decode(proof).ok());
    given.is_some_and(|(mac, proof)| mac.verify_slice(&proof).is_ok())
}

fn mirror_mac(token: &str, answer: &[u8]) -> Option<Hmac<Sha256>> {
    Some(Hmac::new_from_slice(token.as_bytes()).ok()?.chain_update(answer))
}
