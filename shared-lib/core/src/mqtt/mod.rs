//! As much of MQTT 3.1, 3.1.1 and 5 as limits need, over TCP and WebSocket.
//!
//! The codec crates decode a whole packet at once, so they would hold every payload.

mod acks;
mod aliases;
mod link;
mod packet;
pub mod presence;
mod session;
mod topic;
mod upgrade;
mod websocket;

pub use link::Link;
pub use packet::{Connect, Kind, Malformed, Packet, PacketType, Version};
pub use session::{Handshake, Session};
pub use topic::TopicFilter;

/// One thing that a packet asks of the broker. A SUBSCRIBE has one for each of its filters.
#[derive(Clone, Copy, Debug)]
pub struct Demand<'p> {
    pub packet: PacketType,
    pub topic: Option<&'p str>,
    pub bytes: u32,
}

impl Packet {
    pub fn demands(&self) -> impl Iterator<Item = Demand<'_>> {
        let (packet, topics) = match &self.kind {
            Kind::Connect(_) => (Some(PacketType::Connect), &[][..]),
            Kind::Publish { topic, .. } => (Some(PacketType::Publish), std::slice::from_ref(topic)),
            Kind::Subscribe { filters, .. } => (Some(PacketType::Subscribe), &filters[..]),
            Kind::Auth | Kind::Other => (None, &[][..]),
        };
        let count = topics.len().max(1);
        let bytes = self.length.div_ceil(count) as u32;
        (0..count).filter_map(move |place| {
            Some(Demand { packet: packet?, topic: topics.get(place).map(|it| &**it), bytes })
        })
    }
}
