//! The way from the broker to the client, into which Weir puts its refusals.
//!
//! A filter can write to the client only while the broker does. So a refused packet is replaced by
//! a PINGREQ, and its refusal goes out in place of the PINGRESP.

use std::collections::VecDeque;

use super::packet::{self, CONNACK, Malformed, PUBACK, PUBCOMP, PUBREC, SUBACK, Version};

const PINGREQ: [u8; 2] = [0xc0, 0];
const PINGRESP: u8 = 0xd0;
/// A client has no more packet ids than this.
const MAX_OWED: usize = 1 << 16;

/// An acknowledgement that the client waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owed {
    ByBroker {
        id: u16,
    },
    /// With one `code` for a publish, and one for each filter of a SUBSCRIBE.
    Refusal {
        packet_type: u8,
        code: u8,
        id: u16,
        count: u16,
    },
}

#[derive(Default)]
pub(super) struct Acks {
    /// In the order of the client's publishes, which a broker need not keep for a PINGRESP.
    owed: VecDeque<Owed>,
    /// A PINGRESP says nothing, so it does not matter whether the one that is dropped is Weir's.
    is_pinging: bool,
    /// Of the packet that is arriving: its fixed header, and the first two bytes of its body.
    head: Vec<u8>,
    is_dropping_head: bool,
    /// How much of that packet follows its head.
    pub rest: usize,
    /// QoS 2 publishes that the broker has, and delivers once the client has released them.
    unreleased: u32,
    /// The code of the CONNACK.
    pub connack: Option<u8>,
}

impl Acks {
    pub fn owe(&mut self, owed: Owed) -> Result<(), Malformed> {
        // A broker may never acknowledge a publish that it does not allow.
        if self.owed.len() >= MAX_OWED
            && !matches!(self.owed.pop_front(), Some(Owed::ByBroker { .. }))
        {
            return Err(Malformed::Packet("it does not read its acknowledgements"));
        }
        match owed {
            Owed::Refusal { packet_type: SUBACK, .. } => self.owed.push_front(owed),
            _ => self.owed.push_back(owed),
        }
        Ok(())
    }

    pub fn owes(&self, owed: Owed) -> bool {
        self.owed.contains(&owed)
    }

    pub fn is_empty(&self) -> bool {
        self.owed.is_empty() && self.unreleased == 0
    }

    /// Makes sure that the broker will soon write. `to_broker` must end with a whole packet.
    pub fn ping(&mut self, to_broker: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.is_pinging, true) {
            to_broker.extend(PINGREQ);
        }
    }

    /// Gives what the client is to get in place of these bytes from the broker.
    pub fn relay(&mut self, mut bytes: &[u8], version: Version) -> Result<Vec<u8>, Malformed> {
        let mut out = Vec::with_capacity(bytes.len());
        loop {
            let passed = bytes.split_off(..self.rest.min(bytes.len())).unwrap_or_default();
            out.extend_from_slice(passed);
            self.rest -= passed.len();
            if self.rest == 0 && self.head.is_empty() {
                self.write_refusals(&mut out, version);
            }
            let Some(&byte) = bytes.split_off_first() else { break };
            if self.head.is_empty() {
                self.is_dropping_head = byte == PINGRESP && std::mem::take(&mut self.is_pinging);
            }
            self.head.push(byte);
            out.extend((!self.is_dropping_head).then_some(byte));
            if let Some([start, end]) = packet::body_range(&self.head)?
                && self.head.len() == end.min(start + 2)
            {
                self.note_packet(start);
                self.rest = end - self.head.len();
                self.head.clear();
            }
        }
        if self.owed.is_empty() && self.owed.capacity() > 32 {
            self.owed = VecDeque::new();
        }
        Ok(out)
    }

    fn note_packet(&mut self, body_start: usize) {
        let (Some(first), Some(&[high, low])) = (self.head.first(), self.head.get(body_start..))
        else {
            return;
        };
        match first >> 4 {
            CONNACK => drop(self.connack.get_or_insert(low)),
            PUBCOMP => self.unreleased = self.unreleased.saturating_sub(1),
            kind @ (PUBACK | PUBREC) => {
                self.unreleased = self.unreleased.saturating_add((kind == PUBREC).into());
                let acknowledged = Owed::ByBroker { id: u16::from_be_bytes([high, low]) };
                let place = self.owed.iter().position(|owed| *owed == acknowledged);
                place.map(|place| self.owed.remove(place));
            }
            _ => {}
        }
    }

    fn write_refusals(&mut self, out: &mut Vec<u8>, version: Version) {
        while let Some(&Owed::Refusal { packet_type, code, id, count }) = self.owed.front() {
            self.owed.pop_front();
            let no_properties = (packet_type == SUBACK && version == Version::V5).then_some(0);
            let mut body = Vec::from(id.to_be_bytes());
            body.extend(no_properties.into_iter().chain(std::iter::repeat_n(code, count.into())));
            out.extend(packet::fixed_header(packet_type << 4, body.len()).unwrap_or_default());
            out.extend(body);
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.owed.capacity() * size_of::<Owed>()
    }
}
