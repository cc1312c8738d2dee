//! Calls on one HTTP stream, and callouts.
//!
//! The SDK panics at headers that Envoy has already passed on, so callers read and write them only
//! while they hold them.

use std::time::Duration;

use proxy_wasm::{
    hostcalls,
    types::{BufferType, GrpcStatusCode, MapType},
};
use weir_core::{
    config::ConnectionFact,
    http::{Answer, Headers},
};

use super::{ContextId, enter, pairs};
use crate::callouts::Call;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Request,
    Response,
}

impl Side {
    fn headers(self) -> MapType {
        match self {
            Self::Request => MapType::HttpRequestHeaders,
            Self::Response => MapType::HttpResponseHeaders,
        }
    }

    fn body(self) -> BufferType {
        match self {
            Self::Request => BufferType::HttpRequestBody,
            Self::Response => BufferType::HttpResponseBody,
        }
    }

    fn trailers(self) -> MapType {
        match self {
            Self::Request => MapType::HttpRequestTrailers,
            Self::Response => MapType::HttpResponseTrailers,
        }
    }
}

/// A stream that hostcalls are pointed at.
pub struct Http(());

impl Http {
    pub fn of(stream: ContextId) -> Option<Self> {
        enter(stream).then_some(Self(()))
    }

    pub fn headers(&self, side: Side) -> Headers {
        pairs::read(side.headers())
    }

    pub fn header(&self, side: Side, name: &str) -> Option<Vec<u8>> {
        hostcalls::get_map_value_bytes(side.headers(), name).ok()?
    }

    pub fn trailers(&self, side: Side) -> Headers {
        pairs::read(side.trailers())
    }

    /// On the request side, this makes Envoy choose the route again.
    pub fn set_headers(&self, side: Side, headers: &Headers) {
        let _ = hostcalls::set_map_bytes(side.headers(), headers.iter().collect());
    }

    pub fn set_header(&self, side: Side, name: &str, value: Option<&[u8]>) {
        let _ = hostcalls::set_map_value_bytes(side.headers(), name, value);
    }

    pub fn add_header(&self, side: Side, name: &str, value: &[u8]) {
        let _ = hostcalls::add_map_value_bytes(side.headers(), name, value);
    }

    pub fn body(&self, side: Side, start: usize, length: usize) -> Vec<u8> {
        buffer(side.body(), start, length)
    }

    /// Replaces all that Envoy has buffered.
    pub fn set_body(&self, side: Side, body: &[u8]) {
        let _ = hostcalls::set_buffer(side.body(), 0, i32::MAX as usize, body);
    }

    pub fn resume(&self, side: Side) {
        let _ = match side {
            Side::Request => hostcalls::resume_http_request(),
            Side::Response => hostcalls::resume_http_response(),
        };
    }

    pub fn reply(&self, status: u16, headers: &Headers, body: &[u8]) {
        let _ = hostcalls::send_http_response(status.into(), as_text(headers), Some(body));
    }

    pub fn reply_already_exists(&self, message: &str) {
        let _ = hostcalls::send_grpc_response(GrpcStatusCode::AlreadyExists, Some(message), vec![]);
    }

    pub fn property(&self, path: &[&str]) -> Option<Vec<u8>> {
        hostcalls::get_property(path.to_vec()).ok()?
    }

    pub fn text_property(&self, path: &[&str]) -> Option<String> {
        String::from_utf8(self.property(path)?).ok()
    }

    /// Access logs find it as `%FILTER_STATE(wasm.NAME:PLAIN)%`.
    pub fn set_property(&self, name: &str, value: impl AsRef<[u8]>) {
        let _ = hostcalls::set_property(vec![name], Some(value.as_ref()));
    }

    pub fn number_property(&self, path: &[&str]) -> Option<u64> {
        self.property(path)?.try_into().ok().map(u64::from_le_bytes)
    }

    pub fn attempts(&self) -> Option<u64> {
        self.number_property(&["upstream", "request_attempt_count"])
    }

    pub fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>> {
        match fact {
            ConnectionFact::Address => {
                let address = self.text_property(&["source", "address"])?;
                let ip = address.rsplit_once(':').map_or(&*address, |(ip, _port)| ip);
                Some(ip.trim_matches(['[', ']']).into())
            }
            ConnectionFact::Peer => self.property(&["connection", "uri_san_peer_certificate"]),
            ConnectionFact::Route => self.property(&["xds", "route_name"]),
        }
    }

    pub fn certificate(&self) -> Option<Vec<u8>> {
        self.property(&["connection", "mtls"]).filter(|is_mutual| is_mutual == &[1])?;
        let names =
            ["uri_san_peer_certificate", "subject_peer_certificate", "dns_san_peer_certificate"];
        let mut names = names.into_iter().chain(["sha256_peer_certificate_digest"]);
        names.find_map(|name| self.property(&["connection", name]).filter(|it| !it.is_empty()))
    }
}

/// Makes a property outlast an internal redirect, which starts the filter chain afresh.
pub fn keep_for_whole_request(property: &str) {
    // A `DeclarePropertyArguments` message: the name, and the span `DownstreamRequest`.
    let arguments = [&[0x0a, property.len() as u8], property.as_bytes(), &[0x28, 1]].concat();
    let _ = hostcalls::call_foreign_function("declare_property", Some(&arguments));
}

/// Makes the callback that is running pause with no buffering: a headers callback holds the body
/// back with flow control, and a body callback drops its chunk. The SDK has no such `Action`, but
/// the host chooses it for any callback that sends a local reply, and a reply on the root context
/// goes nowhere.
pub fn stop_without_buffering(root: ContextId) {
    if enter(root) {
        let _ = hostcalls::send_http_response(200, Vec::new(), None);
    }
}

/// Starts a callout, and gives its token. `None` means that nothing was sent.
pub fn call(Call { cluster, timeout, headers, body }: &Call) -> Option<u32> {
    let timeout = Duration::from_micros(*timeout);
    hostcalls::dispatch_http_call(cluster, as_text(headers), Some(body), Vec::new(), timeout).ok()
}

/// The reply that is being delivered. `None` if the callout was reset.
pub(super) fn call_reply(body_bytes: usize, has_trailers: bool) -> Option<Answer> {
    let headers =
        Some(pairs::read(MapType::HttpCallResponseHeaders)).filter(|all| !all.is_empty())?;
    Some(Answer {
        body: buffer(BufferType::HttpCallResponseBody, 0, body_bytes),
        trailers: if has_trailers {
            pairs::read(MapType::HttpCallResponseTrailers)
        } else {
            Headers::default()
        },
        ..Answer::from_head(headers)
    })
}

fn buffer(which: BufferType, start: usize, length: usize) -> Vec<u8> {
    if length == 0 {
        return Vec::new();
    }
    hostcalls::get_buffer(which, start, length).ok().flatten().unwrap_or_default()
}

#[expect(unsafe_code, reason = "the SDK takes header values only as text, and they are bytes")]
fn as_text(headers: &Headers) -> Vec<(&str, &str)> {
    // SAFETY: the SDK only takes each value's length and copies its bytes.
    headers.iter().map(|(name, value)| (name, unsafe { str::from_utf8_unchecked(value) })).collect()
}
