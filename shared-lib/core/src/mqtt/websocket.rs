//! WebSocket frames around a stream of MQTT (RFC 6455).
//!
//! Packets need not line up with frames. So each direction is unwrapped into one stream of bytes,
//! and what passes is wrapped anew.

use super::packet::{self, Malformed};

const FINAL: u8 = 0x80;
const RESERVED_BITS: u8 = 0x70;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PONG: u8 = 10;
const MASKED: u8 = 0x80;
const MAX_CONTROL_BYTES: u64 = 125;
/// A stream that has not shown what it is by then is taken for MQTT.
const MAX_SNIFFED_BYTES: usize = 4096;

/// A client must answer it, which gives the filter a callback in which it can write to the broker.
pub const PING: [u8; 6] = [FINAL | 9, 4, b'w', b'e', b'i', b'r'];

struct Header {
    first: u8,
    mask: Option<[u8; 4]>,
    bytes: usize,
    payload_bytes: u64,
}

impl Header {
    /// `None` until all of it has arrived.
    fn read(frame: &[u8]) -> Option<Self> {
        let ([first, second], mut rest) =
            frame.split_first_chunk().map(|(two, rest)| (*two, rest))?;
        let payload_bytes = match second & !MASKED {
            126 => u16::from_be_bytes(*rest.split_off(..2)?.first_chunk()?).into(),
            127 => u64::from_be_bytes(*rest.split_off(..8)?.first_chunk()?),
            short => short.into(),
        };
        let mask =
            if second & MASKED == 0 { None } else { Some(*rest.split_off(..4)?.first_chunk()?) };
        Some(Self { first, mask, bytes: frame.len() - rest.len(), payload_bytes })
    }

    fn opcode(&self) -> u8 {
        self.first & 0x0f
    }

    fn is_control(&self) -> bool {
        self.opcode() >= CLOSE
    }
}

/// One direction's frames.
#[derive(Default)]
pub struct Frames {
    /// The start of a data frame's header, or of a control frame.
    partial: Vec<u8>,
    /// How much of a data frame's payload is yet to come.
    rest: u64,
    /// Turned so that it starts at the next byte.
    mask: Option<[u8; 4]>,
    /// Whole frames, which go on as they are.
    pings_and_pongs: Vec<u8>,
    close: Vec<u8>,
    has_closed: bool,
}

impl Frames {
    /// Gives the payload that these bytes hold.
    pub fn unwrap(&mut self, mut bytes: &[u8]) -> Result<Vec<u8>, Malformed> {
        let mut payload = Vec::with_capacity(bytes.len());
        while !self.has_closed {
            let (start, count) = (payload.len(), self.rest.min(bytes.len() as u64) as usize);
            payload.extend_from_slice(bytes.split_off(..count).unwrap_or_default());
            self.rest -= count as u64;
            if let (Some(mask), Some(added)) = (&mut self.mask, payload.get_mut(start..)) {
                apply_mask(added, *mask);
                mask.rotate_left(count % 4);
            }
            let Some(&byte) = bytes.split_off_first() else { break };
            self.partial.push(byte);
            Header::read(&self.partial).map_or(Ok(()), |header| self.take_frame(&header))?;
        }
        Ok(payload)
    }

    fn take_frame(&mut self, header: &Header) -> Result<(), Malformed> {
        if header.first & RESERVED_BITS != 0 {
            return Err(Malformed::Packet("a WebSocket frame is compressed"));
        } else if !header.is_control() {
            (self.rest, self.mask) = (header.payload_bytes, header.mask);
            self.partial.clear();
        } else if header.payload_bytes > MAX_CONTROL_BYTES {
            return Err(Malformed::Packet("a WebSocket control frame is too long"));
        } else if self.partial.len() == header.bytes + header.payload_bytes as usize {
            // paho does not mask its answers, for which a strict broker would close the connection.
            if header.opcode() == PONG && self.answers_own_ping(header) {
                self.partial.clear();
            }
            self.has_closed = header.opcode() == CLOSE;
            let frames = if self.has_closed { &mut self.close } else { &mut self.pings_and_pongs };
            frames.append(&mut self.partial);
        }
        Ok(())
    }

    fn answers_own_ping(&self, header: &Header) -> bool {
        let mut payload = Vec::from(self.partial.get(header.bytes..).unwrap_or_default());
        header.mask.inspect(|&mask| apply_mask(&mut payload, mask));
        PING.get(2..) == Some(&payload)
    }

    /// One frame with the payload, and then the control frames that have come. A Close waits until
    /// `is_all`, when no earlier payload is held back.
    pub fn wrap(&mut self, mut payload: Vec<u8>, is_all: bool) -> Vec<u8> {
        let mut frames = Vec::with_capacity(payload.len() + 14);
        if !payload.is_empty() {
            let masked = self.mask.map_or(0, |_| MASKED);
            frames.push(FINAL | BINARY);
            match u16::try_from(payload.len()) {
                Ok(length @ ..126) => frames.push(masked | length as u8),
                Ok(length) => frames.extend([masked | 126].into_iter().chain(length.to_be_bytes())),
                Err(_) => {
                    frames.extend(
                        [masked | 127].into_iter().chain((payload.len() as u64).to_be_bytes()),
                    );
                }
            }
            // The client's own latest key is as hard to foresee as a new one.
            self.mask.inspect(|&mask| apply_mask(&mut payload, mask));
            frames.extend(self.mask.iter().flatten());
            frames.append(&mut payload);
        }
        frames.extend(std::mem::take(&mut self.pings_and_pongs));
        if is_all {
            frames.extend(std::mem::take(&mut self.close));
        }
        frames
    }

    pub fn has_closed(&self) -> bool {
        self.has_closed
    }

    pub fn heap_bytes(&self) -> usize {
        self.pings_and_pongs.len()
    }
}

fn apply_mask(bytes: &mut [u8], mask: [u8; 4]) {
    let (words, tail) = bytes.as_chunks_mut();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    tail.iter_mut().zip(mask).for_each(|(byte, key)| *byte ^= key);
}

/// What the first frames of a client that named no MQTT subprotocol show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sniffed {
    Mqtt,
    Other,
    /// This many bytes are whole frames that carry nothing, and can go on meanwhile.
    Unknown(usize),
}

pub fn sniff(frames: &[u8]) -> Sniffed {
    let mut harmless = 0;
    while let Some(header) = frames.get(harmless..).and_then(Header::read)
        && header.first & FINAL != 0
        && header.payload_bytes <= if header.is_control() { MAX_CONTROL_BYTES } else { 0 }
        && let end = harmless + header.bytes + header.payload_bytes as usize
        && end <= frames.len()
    {
        harmless = end;
    }
    let rest = frames.get(harmless..).unwrap_or_default();
    let payload = Frames::default().unwrap(rest.get(..MAX_SNIFFED_BYTES).unwrap_or(rest));
    match payload.map(|payload| packet::starts_with_connect(&payload)) {
        Ok(Some(false)) => Sniffed::Other,
        Ok(None) if rest.len() < MAX_SNIFFED_BYTES => Sniffed::Unknown(harmless),
        _ => Sniffed::Mqtt,
    }
}
