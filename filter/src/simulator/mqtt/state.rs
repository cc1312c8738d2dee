//! What is known of one connection, and of the device and the broker at its ends.

use std::collections::VecDeque;

use crate::{
    entry::{HttpFilter, TcpFilter},
    host::abi::ContextId,
    simulator::history::Time,
};

pub type ConnectionId = usize;

pub enum Filter {
    Tcp(TcpFilter),
    Http(HttpFilter),
}

pub struct MqttConnection {
    pub worker: usize,
    pub context: ContextId,
    /// `None` once it is closed.
    pub filter: Option<Filter>,
    pub device: Device,
    pub broker: BrokerSide,
    pub is_paused: bool,
    /// An old Envoy loses the next chunk of a WebSocket, unless that is paused.
    pub was_resumed: bool,
    pub has_client_ended: bool,
    /// How many bytes have arrived from the client.
    pub received: u64,
    /// What has gone on from a WebSocket, if the router keeps that.
    pub routers_copy: Vec<u8>,
    /// For each side, when the bytes that it last sent arrive.
    pub arrivals: [Time; 2],
}

#[derive(Default)]
pub struct BrokerSide {
    pub in_flight: VecDeque<(Vec<u8>, bool)>,
    /// What it must get before any frame.
    pub awaited: &'static [u8],
    pub frames: Vec<u8>,
    pub bytes: Vec<u8>,
    pub unacknowledged: VecDeque<u8>,
    pub is_accepted: bool,
    pub has_ended: bool,
    /// Those of an accepted client, whole.
    pub publishes: Vec<Vec<u8>>,
}

#[derive(Debug, Default)]
pub struct Device {
    pub client_id: &'static str,
    pub is_v5: bool,
    pub is_websocket: bool,
    /// The broker will not accept it.
    pub is_impostor: bool,
    /// It sends all that it has, and hangs up without reading.
    pub is_hasty: bool,
    pub publishes: Vec<Vec<u8>>,
    pub pings: usize,
    pub in_flight: VecDeque<(Vec<u8>, bool)>,
    /// What it must get before any frame.
    pub awaited: &'static [u8],
    pub has_ended: bool,
    pub frames: Vec<u8>,
    pub bytes: Vec<u8>,
    /// Each PUBACK's packet id and code.
    pub acks: Vec<(u8, u8)>,
    pub pongs: usize,
}
