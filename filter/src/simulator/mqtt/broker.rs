//! A broker that accepts the user `ok`, and answers a PINGREQ before earlier publishes.

use super::{
    state::{ConnectionId, Device, MqttConnection},
    wire::{self, packet},
};
use crate::{host::abi::Side, simulator::world::World};

impl World {
    pub(super) fn broker_receives(&mut self, id: ConnectionId, mut bytes: Vec<u8>, end: bool) {
        self.note(format_args!(
            "the broker gets {} bytes on connection {id}; end: {end}",
            bytes.len()
        ));
        if wire::take_awaited(&mut self.connections[id].broker.awaited, &mut bytes) {
            self.broker_writes(id, wire::UPGRADED.into(), false);
        }
        let MqttConnection { device: Device { is_websocket, .. }, broker, .. } =
            &mut self.connections[id];
        assert!(
            !broker.has_ended || bytes.is_empty(),
            "bytes were sent after the end of the stream"
        );
        let ends_now = end && !std::mem::replace(&mut broker.has_ended, end);
        if *is_websocket { &mut broker.frames } else { &mut broker.bytes }.extend(bytes);
        while let Some((first, payload)) = wire::take_frame(&mut broker.frames, true) {
            assert_ne!(first, wire::PONG_FRAME, "the answer to the filter's own ping got through");
            broker.bytes.extend(payload);
        }
        while let Some(packet) = wire::take_packet(&mut self.connections[id].broker.bytes) {
            self.broker_takes(id, packet);
        }
        if ends_now {
            let delay = self.millis(100..200);
            self.after(delay, move |world| world.broker_sends(id, Vec::new(), true));
        }
    }

    fn broker_takes(&mut self, id: ConnectionId, whole: Vec<u8>) {
        let broker = &mut self.connections[id].broker;
        match whole[0] >> 4 {
            1 => {
                broker.is_accepted = whole.ends_with(b"ok");
                let connack = packet(0x20, &[0, if broker.is_accepted { 0 } else { 5 }]);
                self.broker_sends(id, connack, false);
            }
            _ if !broker.is_accepted => {}
            3 => {
                broker.publishes.push(whole.clone());
                if whole[0] & 2 != 0 {
                    broker.unacknowledged.push_back(whole[6]);
                    let delay = self.latency();
                    self.after(delay, move |world| {
                        let oldest =
                            world.connections[id].broker.unacknowledged.pop_front().unwrap();
                        world.broker_sends(id, packet(0x40, &[0, oldest]), false);
                    });
                }
            }
            12 => self.broker_sends(id, packet(0xd0, &[]), false),
            other => panic!("the broker got a packet of type {other}: {whole:?}"),
        }
    }

    fn broker_sends(&mut self, id: ConnectionId, bytes: Vec<u8>, end: bool) {
        let is_framed = self.connections[id].device.is_websocket && !end;
        self.broker_writes(
            id,
            if is_framed { wire::frame(0x82, &bytes, None) } else { bytes },
            end,
        );
    }

    fn broker_writes(&mut self, id: ConnectionId, mut bytes: Vec<u8>, end: bool) {
        let rest = bytes.split_off(self.rng.usize(..=bytes.len()));
        self.transmit(id, Side::Response, bytes, false);
        self.transmit(id, Side::Response, rest, end);
    }
}
