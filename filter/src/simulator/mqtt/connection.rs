//! Passes a connection's bytes through the filter, as Envoy does for TCP and for a WebSocket.

use std::time::Duration;

use weir_core::http::Headers;

use super::state::{ConnectionId, Device, Filter, MqttConnection};
use crate::{
    entry::Action,
    host::abi::{Side, Transport},
    simulator::{
        host::{Held, StreamContext},
        world::{Worker, WorkerId, World},
    },
    stream::Event,
};

impl World {
    pub fn is_http_filter(&self) -> bool {
        self.scenario.filter.mqtt == Some(Transport::Http)
    }

    pub(super) fn open_connection(&mut self, worker: WorkerId, device: Device) -> ConnectionId {
        let (is_http_filter, minor) =
            (self.is_http_filter(), if self.scenario.is_old_envoy { 36_u64 } else { 40 });
        let Worker { host, roots, current_root, last_context, .. } = &mut self.workers[worker];
        *last_context += 1;
        let (context, root) = (*last_context, roots.get_mut(current_root).unwrap());
        root.streams += 1;
        let properties = [
            ("source.address".into(), b"192.0.2.1:4000".into()),
            (
                "xds.node.user_agent_build_version.version.minor_number".into(),
                minor.to_le_bytes().into(),
            ),
        ];
        let visible = StreamContext {
            root: *current_root,
            properties: properties.into(),
            ..Default::default()
        };
        host.state.borrow_mut().streams.insert(context, visible);
        if is_http_filter {
            let mut state = host.state.borrow_mut();
            let properties = &mut state.streams.get_mut(&context).unwrap().properties;
            properties.insert("request.protocol".into(), b"HTTP/1.1".into());
        }
        let root = *current_root;
        self.enter_vm(worker, context);
        let root = &self.workers[worker].roots[&root].filter;
        let mut filter = match root.transport() {
            Transport::Http => Filter::Http(root.new_filter(context)),
            Transport::Tcp => Filter::Tcp(root.new_tcp_filter(context)),
        };
        if let Filter::Tcp(filter) = &mut filter {
            assert_eq!(filter.on_open(), Action::Continue);
        }
        let (broker, arrivals, received, routers_copy) = Default::default();
        let [is_paused, was_resumed, has_client_ended] = [false; 3];
        let filter = Some(filter);
        self.connections.push(MqttConnection {
            worker,
            context,
            filter,
            device,
            broker,
            is_paused,
            was_resumed,
            has_client_ended,
            received,
            routers_copy,
            arrivals,
        });
        let id = self.connections.len() - 1;
        if is_http_filter {
            self.upgrade(id);
        }
        self.apply_effects(worker);
        id
    }

    fn upgrade(&mut self, id: ConnectionId) {
        let mut request =
            Headers::from_iter([(":method", "GET"), (":path", "/"), ("upgrade", "websocket")]);
        if self.rng.bool() {
            request.add("sec-websocket-protocol", "mqtt");
        }
        for (side, headers) in
            [(Side::Request, request), (Side::Response, Headers::from_iter([(":status", "101")]))]
        {
            self.with_buffer(id, side, |held| held.headers = Some(headers));
            assert_eq!(
                self.call_connection(id, side, Event::Headers { end: false }),
                Action::Continue
            );
            self.with_buffer(id, side, std::mem::take);
        }
    }

    /// Bytes arrive in order, after any delay. `Side::Request` is the client's.
    pub(super) fn transmit(&mut self, id: ConnectionId, side: Side, bytes: Vec<u8>, end: bool) {
        let (now, delay) =
            (self.now.get(), if self.rng.bool() { Duration::ZERO } else { self.latency() });
        let MqttConnection { arrivals, device, broker, worker, .. } = &mut self.connections[id];
        arrivals[side as usize] = arrivals[side as usize].max(now + delay);
        let in_flight =
            if side == Side::Request { &mut device.in_flight } else { &mut broker.in_flight };
        in_flight.push_back((bytes, end));
        let (worker, delay) = (*worker, arrivals[side as usize] - now);
        self.on_worker(worker, delay, move |world| world.read_socket(id, side));
    }

    /// One read may take several writes.
    fn read_socket(&mut self, id: ConnectionId, side: Side) {
        let count = if self.rng.bool() { 1 } else { usize::MAX };
        let MqttConnection { device, broker, filter, .. } = &mut self.connections[id];
        let in_flight =
            if side == Side::Request { &mut device.in_flight } else { &mut broker.in_flight };
        let (writes, ends): (Vec<_>, Vec<_>) =
            in_flight.drain(..count.min(in_flight.len())).unzip();
        let (bytes, end) = (writes.concat(), ends.contains(&true));
        if filter.is_none() || writes.is_empty() {
            return;
        }
        // Envoy keeps only a TCP connection half open.
        let (is_half_closed, closes) =
            (end && !self.is_http_filter(), end && self.is_http_filter());
        if side == Side::Request {
            self.count_from_client(id, bytes.len());
        }
        let buffered = self.with_buffer(id, side, |held| {
            held.body.get_or_insert_default().extend(bytes);
            held.body.as_ref().map_or(0, Vec::len)
        });
        let MqttConnection { was_resumed, is_paused, .. } = self.connections[id];
        let is_old = self.scenario.is_old_envoy && self.is_http_filter() && side == Side::Request;
        self.with_connection_context(id, |it| {
            it.has_stranded_chunk = is_old && was_resumed && !is_paused;
        });
        let action = self.call_connection(id, side, Event::Body { buffered, end: is_half_closed });
        let is_stranded = self.with_connection_context(id, |it| it.has_stranded_chunk);
        let connection = &mut self.connections[id];
        if side == Side::Response {
            assert_eq!(action, Action::Continue, "misuse: the broker's bytes can never be resumed");
            let bytes = self.with_buffer(id, side, std::mem::take).body.unwrap();
            self.device_receives(id, bytes, end);
        } else {
            connection.has_client_ended |= is_half_closed;
            connection.is_paused = action == Action::Pause;
            if !connection.is_paused {
                assert!(!is_stranded, "an old Envoy has lost a chunk");
                connection.was_resumed = false;
                self.send_to_broker(id, false);
            } else {
                self.join_routers_copy(id);
            }
        }
        self.apply_effects(self.connections[id].worker);
        if closes {
            self.close_connection(id);
        }
    }

    fn count_from_client(&mut self, id: ConnectionId, length: usize) {
        self.connections[id].received += length as u64;
        let MqttConnection { received, was_resumed, .. } = self.connections[id];
        self.with_connection_context(id, |context| {
            context.properties.insert("request.size".into(), received.to_le_bytes().into())
        });
        if was_resumed {
            self.join_routers_copy(id);
        }
    }

    /// What a filter pauses lies in one buffer with that copy, behind it.
    fn join_routers_copy(&mut self, id: ConnectionId) {
        let copy = std::mem::take(&mut self.connections[id].routers_copy);
        self.with_buffer(id, Side::Request, |held| {
            held.body.get_or_insert_default().splice(..0, copy);
        });
    }

    pub fn resume_connection(&mut self, id: ConnectionId) {
        let (keeps_buffer, connection) = (!self.is_http_filter(), &mut self.connections[id]);
        assert!(connection.is_paused, "misuse: a resume with no pause");
        (connection.is_paused, connection.was_resumed) = (keeps_buffer, true);
        self.with_connection_context(id, |context| context.is_resumed = false);
        self.send_to_broker(id, keeps_buffer);
    }

    fn with_connection_context<T>(
        &mut self,
        id: ConnectionId,
        act: impl FnOnce(&mut StreamContext) -> T,
    ) -> T {
        let MqttConnection { worker, context, .. } = self.connections[id];
        act(self.workers[worker].host.state.borrow_mut().streams.get_mut(&context).unwrap())
    }

    fn send_to_broker(&mut self, id: ConnectionId, keeps_buffer: bool) {
        let kept = keeps_buffer.then(Vec::new);
        let bytes =
            self.with_buffer(id, Side::Request, |held| std::mem::replace(&mut held.body, kept));
        if self.is_http_filter() && self.scenario.router_keeps_body {
            self.connections[id].routers_copy.extend(bytes.iter().flatten());
        }
        self.broker_receives(id, bytes.unwrap(), self.connections[id].has_client_ended);
    }

    pub fn close_connection(&mut self, id: ConnectionId) {
        let MqttConnection { worker, context, filter: Some(_), .. } = self.connections[id] else {
            return;
        };
        for side in [Side::Request, Side::Response] {
            self.with_buffer(id, side, std::mem::take);
        }
        self.call_connection(id, Side::Response, Event::Closed);
        self.connections[id].filter = None;
        self.forget_context(worker, context);
    }

    pub(super) fn is_connected(&self, id: ConnectionId) -> bool {
        self.connections[id].filter.is_some()
    }

    fn call_connection(&mut self, id: ConnectionId, side: Side, event: Event) -> Action {
        let MqttConnection { worker, context, .. } = self.connections[id];
        self.enter_vm(worker, context);
        let action = match self.connections[id].filter.as_mut().unwrap() {
            Filter::Tcp(filter) => filter.on_event(side, event),
            Filter::Http(filter) => filter.on_event(side, event),
        };
        self.note(format_args!("connection {id}: {side:?} {event:?} -> {action:?}"));
        action
    }

    fn with_buffer<T>(
        &mut self,
        id: ConnectionId,
        side: Side,
        act: impl FnOnce(&mut Held) -> T,
    ) -> T {
        self.with_connection_context(id, |context| act(&mut context.held[side as usize]))
    }
}
