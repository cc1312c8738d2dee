//! Calls on one HTTP stream.
//!
//! Envoy refuses to touch headers or a body that it has already passed on, so callers read and
//! write them only while they hold them.

use weir_core::{
    config::ConnectionFact,
    http::{Answer, Headers, grpc},
};

use super::{
    abi::{Buffer, ContextId, LocalReply, Map, Message, Result, Side, Transport, checked},
    context,
    seam::host,
};

/// Proof that hostcalls are pointed at a stream. A connection has the same properties. It must not be kept across an `await`.
pub struct Http(());

impl Http {
    /// `None` if Envoy no longer has the stream.
    pub fn of(stream: ContextId) -> Option<Self> {
        context::enter(stream).then_some(Self(()))
    }

    pub fn headers(&self, side: Side) -> Headers {
        self.or_reset("read headers", host().map(Map::Headers(Message::Stream(side))))
    }

    pub fn header_number<T: std::str::FromStr>(&self, side: Side, name: &str) -> Option<T> {
        let value = self.or_reset("read a header", host().header(side, name))?;
        str::from_utf8(&value).ok()?.parse().ok()
    }

    pub fn trailers(&self, side: Side) -> Headers {
        self.or_reset("read trailers", host().map(Map::Trailers(Message::Stream(side))))
    }

    /// On the request side, this and the next two make Envoy choose the route again.
    pub fn set_headers(&self, side: Side, headers: &Headers) {
        self.or_reset("set headers", host().set_headers(side, headers));
    }

    pub fn set_header(&self, side: Side, name: &str, value: Option<&[u8]>) {
        self.or_reset("set a header", host().set_header(side, name, value));
    }

    pub fn add_header(&self, side: Side, name: &str, value: &[u8]) {
        self.or_reset("add a header", host().add_header(side, name, value));
    }

    pub fn body(&self, side: Side, start: usize, length: usize) -> Vec<u8> {
        if length == 0 {
            return Vec::new();
        }
        self.or_reset(
            "read a body",
            host().buffer(Buffer::Body(Message::Stream(side)), start, length),
        )
    }

    /// Replaces all that Envoy has buffered.
    pub fn set_body(&self, side: Side, body: &[u8]) {
        self.or_reset("set a body", host().set_buffer(Buffer::Body(Message::Stream(side)), body));
    }

    pub fn resume_request(&self) {
        self.or_reset("resume a request", host().resume_client(Transport::Http));
    }

    pub fn reply(&self, Answer { status, headers, body, .. }: &Answer) {
        self.send(&LocalReply { status: *status, headers, body, grpc_status: None });
    }

    pub fn reply_grpc(&self, code: grpc::Code, message: &str) {
        let (headers, body) = (&Headers::default(), message.as_bytes());
        self.send(&LocalReply { status: 200, headers, body, grpc_status: Some(code) });
    }

    fn send(&self, reply: &LocalReply) {
        self.or_reset("send a reply", host().send_local_reply(reply));
    }

    /// After a call has failed, the stream is no longer what the guards take it for. It is reset,
    /// so that it neither passes unguarded nor hangs.
    fn or_reset<T: Default>(&self, call: &str, result: Result<T>) -> T {
        checked(call, result).unwrap_or_else(|| {
            self.reset();
            T::default()
        })
    }

    pub fn reset(&self) {
        checked("reset a stream", host().close(Transport::Http));
    }

    pub fn property(&self, path: &[&str]) -> Option<Vec<u8>> {
        host().property(path)
    }

    pub fn text_property(&self, path: &[&str]) -> Option<String> {
        String::from_utf8(self.property(path)?).ok()
    }

    pub fn number_property(&self, path: &[&str]) -> Option<u64> {
        self.property(path)?.try_into().ok().map(u64::from_le_bytes)
    }

    /// Access logs find it as `%FILTER_STATE(wasm.NAME:PLAIN)%`.
    pub fn set_property(&self, name: &str, value: impl AsRef<[u8]>) {
        checked("set a property", host().set_property(name, value.as_ref()));
    }

    /// How often the router has tried to send the request.
    pub fn attempts(&self) -> Option<u64> {
        self.number_property(&["upstream", "request_attempt_count"])
    }

    /// How much of its body the client has sent, for a request that declares no length.
    pub fn received_bytes(&self) -> Option<u64> {
        self.number_property(&["request", "size"])
    }

    /// Who made the response, and why.
    pub fn response_details(&self) -> String {
        self.text_property(&["response", "code_details"]).unwrap_or_default()
    }

    /// The names of the virtual host, the route and the cluster. Any may be empty.
    pub fn route_names(&self) -> [Vec<u8>; 3] {
        ["virtual_host_name", "route_name", "cluster_name"]
            .map(|name| self.property(&["xds", name]).unwrap_or_default())
    }

    pub fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>> {
        match fact {
            ConnectionFact::Address => {
                let address = self.text_property(&["source", "address"])?;
                let ip = address.rsplit_once(':').map_or(&*address, |(ip, _port)| ip);
                Some(ip.trim_matches(['[', ']']).into())
            }
            ConnectionFact::Peer => (self.property(&["connection", "uri_san_peer_certificate"]))
                .filter(|name| !name.is_empty())
                .or_else(|| self.tunnel_peer()),
            ConnectionFact::Route => self.property(&["xds", "route_name"]),
        }
    }

    /// In an ambient mesh, mTLS ends at another listener, which leaves the peer in filter state.
    fn tunnel_peer(&self) -> Option<Vec<u8>> {
        self.property(&["filter_state", "io.istio.peer_principal"]).filter(|name| !name.is_empty())
    }

    pub fn is_tls(&self) -> bool {
        self.property(&["connection", "tls_version"]).is_some_and(|version| !version.is_empty())
    }

    /// Whom the client's certificate names, by the first of these that it has.
    pub fn certificate(&self) -> Option<Vec<u8>> {
        const NAMES: [&str; 4] = [
            "uri_san_peer_certificate",
            "subject_peer_certificate",
            "dns_san_peer_certificate",
            "sha256_peer_certificate_digest",
        ];
        if self.property(&["connection", "mtls"]).is_none_or(|is_mutual| is_mutual != [1]) {
            return self.tunnel_peer();
        }
        let read = |name| self.property(&["connection", name]).filter(|value| !value.is_empty());
        NAMES.into_iter().find_map(read)
    }
}
