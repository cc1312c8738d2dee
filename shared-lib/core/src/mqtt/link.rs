//! A [`Session`] over its transport: the bytes of a TCP connection, or of a WebSocket.

use super::{
    Malformed, Session, upgrade,
    websocket::{self, Frames, Sniffed},
};

pub struct Link {
    pub session: Session,
    framing: Framing,
}

enum Framing {
    /// A TCP connection that may yet open a WebSocket, with the client's bytes so far.
    Opening(Vec<u8>),
    Tcp,
    /// A WebSocket that has yet to show what it carries, with the client's bytes so far.
    Unknown(Vec<u8>),
    /// One that carries something else, with the bytes that have yet to go on.
    Other(Vec<u8>),
    WebSocket(Box<WebSocket>),
}

#[derive(Default)]
struct WebSocket {
    from_client: Frames,
    from_broker: Frames,
    owes_ping: bool,
    /// `None` in an HTTP filter, where Envoy has dealt with it.
    upgrade: Option<Upgrade>,
}

struct Upgrade {
    /// Until it has gone on.
    request: Vec<u8>,
    /// What has come of it, until it is whole.
    response: Option<Vec<u8>>,
}

impl Link {
    /// The client may speak MQTT at once, or first open a WebSocket.
    pub fn tcp() -> Self {
        Self { session: Session::default(), framing: Framing::Opening(Vec::new()) }
    }

    /// A broker may speak MQTT with a client that has not `named` it as the subprotocol.
    pub fn websocket(is_named: bool) -> Self {
        let framing = if is_named {
            Framing::WebSocket(Box::default())
        } else {
            Framing::Unknown(Vec::new())
        };
        Self { session: Session::default(), framing }
    }

    /// `None` until that is known.
    pub fn is_mqtt(&self) -> Option<bool> {
        match self.framing {
            Framing::Opening(_) | Framing::Tcp | Framing::WebSocket(_) => Some(true),
            Framing::Unknown(_) => None,
            Framing::Other(_) => Some(false),
        }
    }

    pub fn receive(&mut self, bytes: Vec<u8>) -> Result<(), Malformed> {
        match &mut self.framing {
            Framing::Opening(held) => {
                held.extend(bytes);
                let framing = if !upgrade::may_be_request(held) {
                    Framing::Tcp
                } else if let Some(request) = upgrade::take_request(held)? {
                    let upgrade = Some(Upgrade { request, response: Some(Vec::new()) });
                    Framing::WebSocket(WebSocket { upgrade, ..WebSocket::default() }.into())
                } else {
                    return Ok(());
                };
                let rest = std::mem::take(held);
                self.framing = framing;
                return self.receive(rest);
            }
            Framing::Tcp => self.session.receive(bytes),
            Framing::WebSocket(socket) => self.session.receive(socket.from_client.unwrap(&bytes)?),
            Framing::Other(held) => held.extend(bytes),
            Framing::Unknown(held) => {
                held.extend(bytes);
                match (websocket::sniff(held), std::mem::take(held)) {
                    (Sniffed::Unknown(_), all) => *held = all,
                    (Sniffed::Other, all) => self.framing = Framing::Other(all),
                    (Sniffed::Mqtt, all) => {
                        self.framing = Framing::WebSocket(Box::default());
                        return self.receive(all);
                    }
                }
            }
        }
        Ok(())
    }

    /// Whether this many bytes from the client can go on unread. If so, they are taken note of.
    pub fn skip(&mut self, count: usize) -> bool {
        match &self.framing {
            Framing::Tcp => self.session.skip(count),
            Framing::Other(held) => held.is_empty(),
            Framing::Opening(_) | Framing::Unknown(_) | Framing::WebSocket(_) => false,
        }
    }

    pub fn skip_from_broker(&mut self, count: usize) -> bool {
        match self.framing {
            Framing::Tcp => self.session.skip_from_broker(count),
            Framing::Opening(_) | Framing::Unknown(_) | Framing::Other(_) => true,
            Framing::WebSocket(_) => false,
        }
    }

    /// What is to go to the broker now.
    pub fn take_output(&mut self) -> Vec<u8> {
        match &mut self.framing {
            Framing::Opening(_) | Framing::Tcp => self.session.take_output(),
            Framing::Other(held) => std::mem::take(held),
            Framing::Unknown(held) => match websocket::sniff(held) {
                Sniffed::Unknown(harmless) => held.drain(..harmless).collect(),
                Sniffed::Mqtt | Sniffed::Other => Vec::new(),
            },
            Framing::WebSocket(socket) => {
                // An HTTP filter can write to the broker only once each time that the client writes.
                // So if a packet stays behind, the client is pinged, as soon as the broker writes.
                let is_all = matches!(self.session.next_packet(), Ok(None));
                if !is_all && socket.upgrade.is_none() {
                    socket.owes_ping = true;
                    self.session.prompt_broker();
                }
                let frames = socket.from_client.wrap(self.session.take_output(), is_all);
                match socket.upgrade.as_mut().filter(|it| !it.request.is_empty()) {
                    Some(upgrade) => [std::mem::take(&mut upgrade.request), frames].concat(),
                    None => frames,
                }
            }
        }
    }

    /// Gives what the client is to get in place of these bytes from the broker.
    pub fn relay_from_broker(&mut self, bytes: &[u8]) -> Result<Vec<u8>, Malformed> {
        let Framing::WebSocket(socket) = &mut self.framing else {
            return self.session.relay_from_broker(bytes);
        };
        let in_response = socket.upgrade.as_mut().map_or(Ok(0), |it| it.read_response(bytes))?;
        let (response, bytes) = bytes.split_at_checked(in_response).unwrap_or_default();
        let payload = self.session.relay_from_broker(&socket.from_broker.unwrap(bytes)?)?;
        let mut frames = socket.from_broker.wrap(payload, true);
        frames.splice(..0, response.iter().copied());
        if std::mem::take(&mut socket.owes_ping) && !socket.from_broker.has_closed() {
            frames.extend(websocket::PING);
        }
        Ok(frames)
    }

    /// Whether the client has sent a WebSocket's Close.
    pub fn has_closed(&self) -> bool {
        matches!(&self.framing, Framing::WebSocket(socket) if socket.from_client.has_closed())
    }

    pub fn heap_bytes(&self) -> usize {
        let frames = match &self.framing {
            Framing::WebSocket(socket) => socket.from_client.heap_bytes(),
            Framing::Opening(held) => held.len(),
            _ => 0,
        };
        self.session.heap_bytes() + frames
    }
}

impl Upgrade {
    /// How many of these bytes from the broker belong to its response.
    fn read_response(&mut self, bytes: &[u8]) -> Result<usize, Malformed> {
        let Some(response) = &mut self.response else { return Ok(0) };
        let before = response.len();
        response.extend_from_slice(bytes);
        let Some(length) = upgrade::response_length(response)? else { return Ok(bytes.len()) };
        self.response = None;
        Ok(length.saturating_sub(before))
    }
}
