//! Passes each piece of a request and of its response through the filter, as Envoy does.

use std::{collections::BTreeMap, time::Duration};

use weir_core::http::{Answer, Headers};

use super::{
    history::{CallId, Ending},
    host::{Held, StreamContext, head},
    scenario::BUFFER_BYTES,
    world::{Direction, HttpStream, Iteration, Piece, StreamId, Worker, WorkerId, World},
};
use crate::{entry::Action, host::abi::Side, stream::Event};

impl World {
    pub fn open_stream(
        &mut self,
        call: CallId,
        worker: WorkerId,
        properties: BTreeMap<String, Vec<u8>>,
    ) -> StreamId {
        let Worker { host, roots, current_root, last_context, .. } = &mut self.workers[worker];
        *last_context += 1;
        let (context, root) = (*last_context, roots.get_mut(current_root).unwrap());
        root.streams += 1;
        let visible = StreamContext { root: *current_root, properties, ..StreamContext::default() };
        host.state.borrow_mut().streams.insert(context, visible);
        self.streams.push(HttpStream {
            call,
            worker,
            context,
            filter: Some(root.filter.new_filter(context)),
            directions: Default::default(),
            sent_at: None,
            forwarded: Default::default(),
            routers_copy: Vec::new(),
            received: Answer::default(),
            has_response: false,
            is_answered_locally: false,
        });
        self.streams.len() - 1
    }

    pub fn is_open(&self, id: StreamId) -> bool {
        self.streams[id].filter.is_some()
    }

    /// Whether the request can still reach the application, and its answer the client.
    pub fn is_proxying(&self, id: StreamId) -> bool {
        self.is_open(id) && !self.streams[id].is_answered_locally
    }

    pub fn with_context<T>(
        &mut self,
        id: StreamId,
        act: impl FnOnce(&mut StreamContext) -> T,
    ) -> T {
        let HttpStream { worker, context, .. } = &self.streams[id];
        act(self.workers[*worker].host.state.borrow_mut().streams.get_mut(context).unwrap())
    }

    pub fn set_property(&mut self, id: StreamId, name: &str, value: impl Into<Vec<u8>>) {
        self.with_context(id, |context| context.properties.insert(name.into(), value.into()));
    }

    pub fn deliver(&mut self, id: StreamId, side: Side, piece: Piece) {
        self.streams[id].has_response |= side == Side::Response;
        let direction = self.direction(id, side);
        if direction.iteration == Iteration::StoppedAll {
            return direction.backlog.push_back(piece);
        }
        direction.has_ended = piece.is_last();
        let follows_a_resume =
            direction.is_buffering && direction.iteration == Iteration::Continuing;
        if let (Side::Request, Piece::Body(chunk, _)) = (side, &piece) {
            direction.length += chunk.len() as u64;
            let length = direction.length;
            self.set_property(id, "request.size", length.to_le_bytes());
            // The chunk is added to the router's copy.
            if follows_a_resume && self.scenario.router_keeps_body {
                let copy = std::mem::take(&mut self.streams[id].routers_copy);
                self.with_held(id, side, |held| held.body = Some(copy));
            }
        }
        let (held_before, event) = self.with_held(id, side, |held| {
            (held.body.as_ref().map_or(0, Vec::len), hold(held, piece))
        });

        let (action, stops_all) = self.call_filter(id, side, event);
        let is_body = matches!(event, Event::Body { .. });
        self.direction(id, side).is_buffering = is_body && action == Action::Pause && !stops_all;
        self.direction(id, side).iteration = match (action, stops_all, event) {
            (_, true, Event::Headers { .. }) => Iteration::StoppedAll,
            (Action::Continue, false, _) => Iteration::Continuing,
            _ => Iteration::Stopped,
        };
        let loses_chunk =
            self.scenario.is_old_envoy && follows_a_resume && action == Action::Continue;
        if is_body && (stops_all || loses_chunk) {
            self.with_held(id, side, |held| held.body.as_mut().unwrap().truncate(held_before));
        }
        if self.direction(id, side).iteration == Iteration::Continuing {
            self.pass_on(id, side);
        }
        self.apply_effects(self.streams[id].worker);

        let is_over_limit =
            matches!(event, Event::Body { buffered, .. } if buffered > BUFFER_BYTES);
        if is_over_limit && self.direction(id, side).is_buffering && self.is_proxying(id) {
            self.fail(id, 413, "request_payload_too_large");
        }
    }

    pub fn resume(&mut self, id: StreamId) {
        self.note(format_args!("stream {id} is resumed"));
        self.with_context(id, |context| context.is_resumed = false);
        let iteration = std::mem::take(&mut self.direction(id, Side::Request).iteration);
        assert_ne!(iteration, Iteration::Continuing, "misuse: a resume with no pause");
        if self.is_proxying(id) {
            self.pass_on(id, Side::Request);
        }
        while let Some(piece) = self.direction(id, Side::Request).backlog.pop_front()
            && self.is_proxying(id)
        {
            self.deliver(id, Side::Request, piece);
        }
    }

    /// Envoy answers by itself, unless the response has begun.
    pub fn fail(&mut self, id: StreamId, status: u16, details: &str) {
        if self.is_open(id) && !self.streams[id].has_response {
            self.with_context(id, |context| context.is_answered = true);
            self.send_local_reply(
                id,
                Answer::new(status, Headers::default(), details.into()),
                details,
            );
        }
    }

    pub fn send_local_reply(&mut self, id: StreamId, mut answer: Answer, details: &str) {
        self.note(format_args!("stream {id} gets a local {} {details}", answer.status));
        self.end_hold(id);
        self.streams[id].is_answered_locally = true;
        self.set_property(id, "response.code_details", details);
        if self.scenario.rewords_replies {
            (answer.status, answer.body) = (418, b"reworded".into());
        }
        let body = (!answer.body.is_empty()).then(|| Piece::Body(answer.body.clone(), true));
        // A reply that replaces a response goes to the client with no filter.
        let is_direct = self.streams[id].has_response;
        for piece in [Piece::Headers(head(&answer), body.is_none())].into_iter().chain(body) {
            if is_direct {
                self.receive(id, piece);
            } else {
                self.deliver(id, Side::Response, piece);
            }
        }
    }

    /// Gives the stream's properties.
    pub fn close_stream(&mut self, id: StreamId) -> BTreeMap<String, Vec<u8>> {
        self.with_context(id, |context| {
            (context.held, context.is_answered) = (Default::default(), true);
        });
        self.call_filter(id, Side::Response, Event::Closed);
        let HttpStream { worker, context, call, .. } = self.streams[id];
        self.streams[id].filter = None;
        let properties = self.forget_context(worker, context);
        if let Some(verdict) = properties.get("weir.verdict") {
            self.history.calls[call].verdict = String::from_utf8_lossy(verdict).into();
        }
        properties
    }

    /// The client hangs up, or Envoy resets it.
    pub fn break_stream(&mut self, id: StreamId) {
        if self.is_open(id) {
            self.history.calls[self.streams[id].call].ending.get_or_insert(Ending::Broken);
            self.close_stream(id);
        }
    }

    fn call_filter(&mut self, id: StreamId, side: Side, event: Event) -> (Action, bool) {
        let HttpStream { worker, context, call, .. } = self.streams[id];
        self.enter_vm(worker, context);
        let action = self.streams[id].filter.as_mut().unwrap().on_event(side, event);
        let stops_all = self.workers[worker].host.state.borrow().stops_next_iteration;
        self.note(format_args!(
            "stream {id} of call {call}: {side:?} {event:?} -> {action:?} {stops_all}"
        ));
        (action, stops_all)
    }

    /// Sends on all that is held.
    fn pass_on(&mut self, id: StreamId, side: Side) {
        let Held { headers, body, trailers } = self.with_held(id, side, std::mem::take);
        let ends = self.direction(id, side).has_ended && trailers.is_none();
        let headers = headers.map(|headers| Piece::Headers(headers, ends && body.is_none()));
        let pieces =
            [headers, body.map(|body| Piece::Body(body, ends)), trailers.map(|_| Piece::Trailers)];
        for piece in pieces.into_iter().flatten() {
            match side {
                Side::Request => self.route(id, piece),
                Side::Response => self.receive(id, piece),
            }
        }
    }

    /// A piece of the response reaches the client.
    fn receive(&mut self, id: StreamId, piece: Piece) {
        self.with_context(id, |context| context.is_answered = true);
        let (stream, is_last) = (&mut self.streams[id], piece.is_last());
        match piece {
            Piece::Headers(headers, _) => {
                stream.received =
                    Answer::new(headers.number(":status").unwrap(), headers, Vec::new());
            }
            Piece::Body(chunk, _) => stream.received.body.extend(chunk),
            Piece::Trailers => {}
        }
        if is_last {
            let (answer, worker) = (std::mem::take(&mut stream.received), stream.worker);
            let ending = &mut self.history.calls[stream.call].ending;
            assert!(ending.replace(Ending::Answered(answer)).is_none(), "a request ends twice");
            self.on_worker(worker, Duration::ZERO, move |world| world.break_stream(id));
        }
    }

    /// The filter has given its verdict.
    pub fn end_hold(&mut self, id: StreamId) {
        let HttpStream { call, sent_at, .. } = &mut self.streams[id];
        if let Some(sent_at) = sent_at.take() {
            self.history.calls[*call].held_for = self.now.get() - sent_at;
        }
    }

    fn direction(&mut self, id: StreamId, side: Side) -> &mut Direction {
        &mut self.streams[id].directions[side as usize]
    }

    fn with_held<T>(&mut self, id: StreamId, side: Side, act: impl FnOnce(&mut Held) -> T) -> T {
        self.with_context(id, |context| act(&mut context.held[side as usize]))
    }
}

fn hold(held: &mut Held, piece: Piece) -> Event {
    match piece {
        Piece::Headers(headers, end) => {
            held.headers = Some(headers);
            Event::Headers { end }
        }
        Piece::Body(chunk, end) => {
            let body = held.body.get_or_insert_default();
            body.extend(chunk);
            Event::Body { buffered: body.len(), end }
        }
        Piece::Trailers => {
            held.trailers = Some(Headers::from_iter([("x-checksum", "1")]));
            Event::Trailers
        }
    }
}
