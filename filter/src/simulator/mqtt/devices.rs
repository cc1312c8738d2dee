//! The devices: what they publish, how they cut it up, and when they hang up.

use std::time::Duration;

use super::{
    state::{ConnectionId, Device, MqttConnection},
    wire::{self, packet, text},
};
use crate::{
    host::abi::Side,
    simulator::{scenario::USERS, world::World},
};

/// Long enough for every publish to have had its turn.
const STAYS_FOR: Duration = Duration::from_secs(8);

impl World {
    pub fn plan_devices(&mut self, during: u64) {
        for _ in 0..self.rng.usize(1..6) {
            let (delay, device) = (self.millis(0..during), self.any_device());
            self.after(delay, move |world| {
                let worker = world.any_worker();
                world.on_worker(worker, Duration::ZERO, move |world| {
                    let id = world.open_connection(worker, device);
                    world.run_device(id);
                });
            });
        }
    }

    fn any_device(&mut self) -> Device {
        let is_v5 = self.rng.bool();
        let publish = |number: u8| {
            let qos = self.rng.u8(..2);
            let (id, properties) =
                (&[0, number][..2 * usize::from(qos)], &[0][..usize::from(is_v5)]);
            let payload = vec![number; self.rng.usize(1..60)];
            packet(0x30 | qos << 1, &[&text("t"), id, properties, &payload].concat())
        };
        let publishes = Vec::from_iter((1..9).map(publish));
        Device {
            client_id: self.rng.choice(&USERS[..2]).unwrap(),
            is_v5,
            is_websocket: self.is_http_filter() || self.chance(0.4),
            is_impostor: self.chance(0.2),
            is_hasty: self.chance(0.3),
            publishes: publishes[..self.rng.usize(..=8)].into(),
            pings: self.rng.usize(..3),
            ..Device::default()
        }
    }

    /// It does not wait for its CONNACK.
    fn run_device(&mut self, id: ConnectionId) {
        let device = &self.connections[id].device;
        let (level, properties) = if device.is_v5 { (5, &[0][..]) } else { (4, &[][..]) };
        let names =
            [device.client_id, if device.is_impostor { "no" } else { "ok" }].map(text).concat();
        let mut packets = device.publishes.clone();
        for _ in 0..device.pings {
            packets.insert(self.rng.usize(..=packets.len()), packet(0xc0, &[]));
        }
        packets.insert(
            0,
            packet(0x10, &[&text("MQTT"), &[level, 0x80, 0, 0][..], properties, &names].concat()),
        );

        let (is_hasty, mut stream) = (device.is_hasty, packets.concat());
        if device.is_websocket {
            let frame = |part| wire::frame(0x82, part, Some(self.rng.u32(..).to_be_bytes()));
            stream = stream.chunks(37).flat_map(frame).collect();
        }
        let is_upgraded_here = !self.is_http_filter();
        let MqttConnection { device, broker, .. } = &mut self.connections[id];
        if device.is_websocket && is_upgraded_here {
            (broker.awaited, device.awaited) = (wire::UPGRADE, wire::UPGRADED);
            stream = [wire::UPGRADE, &stream].concat();
        }
        while !stream.is_empty() {
            let length =
                if self.chance(0.3) { stream.len() } else { self.rng.usize(1..=stream.len()) };
            self.transmit(id, Side::Request, stream.drain(..length).collect(), false);
        }
        if is_hasty {
            return self.hang_up(id);
        }
        self.after(STAYS_FOR, move |world| world.hang_up(id));
    }

    fn hang_up(&mut self, id: ConnectionId) {
        if !std::mem::replace(&mut self.connections[id].device.has_ended, true) {
            self.transmit(id, Side::Request, Vec::new(), true);
        }
    }

    pub(super) fn device_receives(&mut self, id: ConnectionId, mut bytes: Vec<u8>, end: bool) {
        let device = &mut self.connections[id].device;
        wire::take_awaited(&mut device.awaited, &mut bytes);
        if device.is_websocket { &mut device.frames } else { &mut device.bytes }.extend(bytes);
        let mut is_pinged = false;
        while let Some((first, payload)) = wire::take_frame(&mut device.frames, false) {
            is_pinged |= first == wire::PING_FRAME;
            device.bytes.extend(payload.into_iter().filter(|_| first != wire::PING_FRAME));
        }
        while let Some(packet) = wire::take_packet(&mut device.bytes) {
            match packet[..] {
                [0x20, ..] => {}
                [0x40, _, 0, id, ref code @ ..] => {
                    device.acks.push((id, code.first().copied().unwrap_or(0)));
                }
                [0xd0, 0] => device.pongs += 1,
                _ => panic!("the device got {packet:?}"),
            }
        }
        if is_pinged && !device.has_ended {
            self.transmit(
                id,
                Side::Request,
                wire::frame(wire::PONG_FRAME, b"weir", Some([1; 4])),
                false,
            );
        }
        // Once both sides have ended, Envoy closes the connection.
        if end && self.connections[id].device.has_ended {
            self.on_worker(self.connections[id].worker, Duration::ZERO, move |world| {
                world.close_connection(id);
            });
        }
    }
}
