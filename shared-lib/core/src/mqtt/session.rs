//! One connection's two streams of MQTT. It decides nothing, and does no I/O.
//!
//! The client's bytes wait in an inbox. [`Session::next_packet`] shows the head of the first packet,
//! which is then admitted to the output or refused. The rest of it follows as it arrives.

use super::{
    acks::{Acks, Owed},
    aliases::Aliases,
    packet::{self, Kind, Malformed, PINGREQ, PUBACK, PUBCOMP, PUBREC, Packet, SUBACK, Version},
};

const QUOTA_EXCEEDED: u8 = 0x97;
const FAILURE: u8 = 0x80;

/// What the broker has said of the CONNECT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handshake {
    Pending,
    Accepted,
    Rejected,
}

#[derive(Default)]
pub struct Session {
    /// Known once the CONNECT has been admitted.
    version: Option<Version>,
    inbox: Vec<u8>,
    /// How much of the inbox has been dealt with.
    consumed: usize,
    /// How much of it has been searched for packets that may overtake.
    searched: usize,
    /// How much of the last packet is yet to come.
    rest: usize,
    drops_rest: bool,
    output: Vec<u8>,
    aliases: Aliases,
    acks: Acks,
}

impl Session {
    pub(super) fn receive(&mut self, bytes: Vec<u8>) {
        self.searched = self.searched.saturating_sub(self.consumed);
        self.inbox.drain(..std::mem::take(&mut self.consumed));
        if self.inbox.is_empty() {
            self.inbox = bytes;
        } else {
            self.inbox.extend(bytes);
        }
        self.move_rest();
    }

    fn unread(&self) -> &[u8] {
        self.inbox.get(self.consumed..).unwrap_or_default()
    }

    fn move_rest(&mut self) {
        let end = self.inbox.len().min(self.consumed + self.rest);
        let arrived = self.inbox.get(self.consumed..end).unwrap_or_default();
        if !self.drops_rest {
            self.output.extend_from_slice(arrived);
        }
        (self.rest, self.consumed) = (self.rest - arrived.len(), end);
        if end == self.inbox.len() {
            (self.inbox, self.consumed, self.searched) = (Vec::new(), 0, 0);
        }
    }

    /// Takes note of this many bytes from the client, if they are all of an admitted payload. They
    /// can then go on unread.
    pub(super) fn skip(&mut self, count: usize) -> bool {
        let may_skip = self.output.is_empty() && !self.drops_rest && count <= self.rest;
        self.rest -= if may_skip { count } else { 0 };
        may_skip
    }

    /// The same for bytes from the broker. The last of a packet is read, since refusals may follow it.
    pub(super) fn skip_from_broker(&mut self, count: usize) -> bool {
        let may_skip = count < self.acks.rest;
        self.acks.rest -= if may_skip { count } else { 0 };
        may_skip
    }

    /// The packet that is next to be admitted or refused, once its head has arrived. A publish has
    /// its whole topic, even if the client gave only an alias.
    pub fn next_packet(&self) -> Result<Option<Packet>, Malformed> {
        let mut packet = packet::read_head(self.unread(), self.version)?;
        if let Some(Packet { kind: Kind::Publish { topic, alias: Some(alias), .. }, .. }) =
            &mut packet
            && topic.is_empty()
        {
            let unknown = Malformed::Packet("a PUBLISH has an alias that was never set");
            self.aliases.get(*alias).ok_or(unknown)?.0.clone_into(topic);
        }
        Ok(packet)
    }

    pub fn admit(&mut self, packet: &Packet) -> Result<(), Malformed> {
        (self.rest, self.drops_rest) = (packet.length, false);
        match packet.kind {
            Kind::Connect(ref connect) => self.version = Some(connect.version),
            Kind::Publish { ref topic, qos, is_resent, id, alias } => {
                if let Some(alias) = alias {
                    if self.aliases.get(alias).is_some_and(|(_, is_known)| !is_known) {
                        self.write_topic(topic)?;
                    }
                    self.aliases.note(alias, topic, true);
                }
                if qos > 0 && !(is_resent && self.acks.owes(Owed::ByBroker { id })) {
                    self.acks.owe(Owed::ByBroker { id })?;
                }
            }
            Kind::Subscribe { .. } | Kind::Auth | Kind::Other => {}
        }
        self.move_rest();
        Ok(())
    }

    /// Starts the publish anew with its topic, if it has only an alias that a refused one had set.
    fn write_topic(&mut self, topic: &str) -> Result<(), Malformed> {
        let unread = self.unread();
        let Some([start, end]) = packet::body_range(unread)? else { return Ok(()) };
        let (Some(&first), Some([0, 0])) = (unread.first(), unread.get(start..start + 2)) else {
            return Ok(());
        };
        let header = packet::fixed_header(first, end - start + topic.len());
        self.output.extend(header.ok_or(Malformed::Packet("a PUBLISH has no room for its topic"))?);
        self.output.extend((topic.len() as u16).to_be_bytes().iter().chain(topic.as_bytes()));
        (self.consumed, self.rest) = (self.consumed + start + 2, end - start - 2);
        Ok(())
    }

    /// Whether the protocol has a way to refuse this packet and keep the connection.
    pub fn can_refuse(&self, packet: &Packet) -> bool {
        match packet.kind {
            Kind::Publish { qos: 0, .. } => true,
            // The broker may have the first copy, and would keep its packet id for ever.
            Kind::Publish { qos: 2, is_resent: true, .. } => false,
            Kind::Publish { .. } => self.version == Some(Version::V5),
            Kind::Subscribe { .. } => self.version != Some(Version::V3_1),
            Kind::Connect(_) | Kind::Auth | Kind::Other => false,
        }
    }

    /// Drops the packet, and tells the client if it waits for an acknowledgement.
    pub fn refuse(&mut self, packet: &Packet, is_over_limit: bool) -> Result<(), Malformed> {
        let has_reason = is_over_limit && self.version == Some(Version::V5);
        let code = if has_reason { QUOTA_EXCEEDED } else { FAILURE };
        let refusal = |packet_type, id, count| Owed::Refusal { packet_type, code, id, count };
        let refusal = match packet.kind {
            Kind::Publish { qos, id, .. } => {
                (qos > 0).then(|| refusal(if qos == 1 { PUBACK } else { PUBREC }, id, 1))
            }
            Kind::Subscribe { id, ref filters } => Some(refusal(SUBACK, id, filters.len() as u16)),
            Kind::Connect(_) | Kind::Auth | Kind::Other => None,
        };
        if let Some(refusal) = refusal {
            self.acks.owe(refusal)?;
            self.acks.ping(&mut self.output);
        }
        self.discard(packet);
        Ok(())
    }

    /// Drops the packet, and tells nobody.
    pub fn discard(&mut self, packet: &Packet) {
        if let Kind::Publish { topic, alias: Some(alias), .. } = &packet.kind {
            self.aliases.note(*alias, topic, false);
        }
        (self.rest, self.drops_rest) = (packet.length, true);
        self.move_rest();
    }

    /// Admits the acknowledgements behind a packet that waits, and says whether there were
    /// any. Held up, they would fill the broker's window of messages in flight.
    pub fn let_replies_overtake(&mut self, pings_too: bool) -> bool {
        let start = self.searched.max(self.consumed);
        let (mut read, mut kept) = (start, start);
        while let Some(unread) = self.inbox.get(read..)
            && let Ok(Some([_, length])) = packet::body_range(unread)
            && let Some(whole @ [first, ..]) = unread.get(..length)
        {
            let is_reply =
                matches!(first >> 4, PUBACK..=PUBCOMP) || pings_too && first >> 4 == PINGREQ;
            if is_reply && read > self.consumed && packet::read_head(whole, self.version).is_ok() {
                self.output.extend_from_slice(whole);
            } else {
                self.inbox.copy_within(read..read + length, kept);
                kept += length;
            }
            read += length;
        }
        self.searched = kept;
        self.inbox.drain(kept..read).len() > 0
    }

    /// Makes sure that the broker will soon write. Only while a packet waits to be decided.
    pub fn prompt_broker(&mut self) {
        if self.handshake() == Handshake::Accepted {
            self.acks.ping(&mut self.output);
        }
    }

    /// What is to go to the broker.
    pub(super) fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// Gives what the client is to get in place of these bytes from the broker.
    pub(super) fn relay_from_broker(&mut self, bytes: &[u8]) -> Result<Vec<u8>, Malformed> {
        self.acks.relay(bytes, self.version.unwrap_or(Version::V5))
    }

    pub fn handshake(&self) -> Handshake {
        match self.acks.connack {
            None => Handshake::Pending,
            Some(0) => Handshake::Accepted,
            Some(_) => Handshake::Rejected,
        }
    }

    /// Whether the client has been sent every acknowledgement that it waits for.
    pub fn is_acknowledged(&self) -> bool {
        self.acks.is_empty()
    }

    /// Without the output, which does not stay.
    pub(super) fn heap_bytes(&self) -> usize {
        self.inbox.len() + self.aliases.heap_bytes() + self.acks.heap_bytes()
    }
}
