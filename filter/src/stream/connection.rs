//! One MQTT connection's bytes, on their way through Envoy's buffers.
//!
//! Envoy sends on all of the client's buffer or none of it. So that buffer is read, and is then
//! replaced with what has been admitted. Bytes that are not needed yet stay unread, which holds the
//! client back. The broker's bytes cannot be held, and are rewritten as they pass.

use std::{
    cell::{RefCell, RefMut},
    convert::Infallible,
    future::poll_fn,
    rc::Rc,
    task::{Poll, Waker},
};

use serde_json::Value;
use weir_core::{
    config::ConnectionFact,
    mqtt::{Handshake, Link, Packet, Session},
    tags::{Proxy, metadata},
};

use super::{
    connection_state::{Access, Interruption, State},
    event::{Event, Flow},
};
use crate::{
    host::{
        abi::{ContextId, Side, Transport},
        http::Http,
        pipe::Pipe,
        undocumented,
    },
    runtime::{Budget, Need},
};

/// Past this, what a client sends behind a packet that waits is left with Envoy.
const MAX_READ_AHEAD: usize = 1 << 20;

#[derive(Clone)]
pub struct Connection(Rc<RefCell<State>>);

impl Connection {
    pub fn new(id: ContextId, transport: Transport, link: Link, budget: &Budget) -> Self {
        let state = State {
            id,
            transport,
            link,
            access: Access::None,
            buffered: 0,
            read: 0,
            received: 0,
            is_buffering: false,
            is_unflushed: false,
            needs_resume: false,
            resumed_in: None,
            client_has_ended: false,
            interruption: None,
            reservation: budget.reservation(id.into(), Need::New),
            waker: None,
            watches_broker: false,
        };
        Self(Rc::new(state.into()))
    }

    /// `Side::Request` is the client's.
    pub fn on_event(&self, side: Side, event: Event, poll_task: impl FnOnce()) -> Flow {
        let mut state = self.0.borrow_mut();
        match (side, event) {
            (Side::Request, Event::Body { buffered, end }) => {
                let is_plain = !state.is_unflushed && !state.needs_resume && !end;
                if (is_plain || state.link.is_mqtt() == Some(false)) && state.link.skip(buffered) {
                    state.access = Access::None;
                    return Flow::Continue;
                }
                state.take_in(buffered);
                (state.access, state.is_unflushed) = (Access::InCallback, true);
                state.client_has_ended |= end;
            }
            (Side::Response, Event::Body { buffered, end }) => {
                state.relay_from_broker(buffered, end);
                return Flow::Continue;
            }
            (_, Event::Closed) => {
                (state.interruption, state.access) = (Some(Interruption::Closed), Access::None);
            }
            // Trailers would send on what is held.
            (Side::Request, _) => return Flow::Pause,
            (Side::Response, _) => return Flow::Continue,
        }
        drop(state);
        poll_task();
        let mut state = self.0.borrow_mut();
        let is_held = state.access != Access::None;
        if is_held {
            state.pause();
        }
        state.is_buffering = is_held;
        if is_held { Flow::Pause } else { Flow::Continue }
    }

    /// How much it holds in the filter's own memory.
    pub fn held_bytes(&self) -> usize {
        self.0.borrow().link.heap_bytes()
    }

    pub fn session(&self) -> RefMut<'_, Session> {
        RefMut::map(self.0.borrow_mut(), |state| &mut state.link.session)
    }

    /// Whether the next flush must be the last, because it takes the client's end of stream along.
    pub fn is_ending(&self) -> bool {
        self.0.borrow().is_ending()
    }

    /// Waits until a WebSocket has shown whether it carries MQTT. Any other then passes by itself.
    pub async fn is_mqtt(&self) -> Result<bool, Interruption> {
        self.until(false, |state, waker| {
            state.read_on()?;
            if state.link.is_mqtt() != Some(true) {
                state.flush_all(waker)?;
            }
            Ok(state.link.is_mqtt())
        })
        .await
    }

    /// Waits for the head of a packet, which must then be admitted or refused. Once there is none
    /// left, what was admitted is sent on.
    pub async fn next_packet(&self) -> Result<Packet, Interruption> {
        self.until(false, |state, waker| {
            // With no way to send it on, an admitted packet could be saved up for a burst.
            while state.access != Access::None {
                if let Some(packet) = state.link.session.next_packet()? {
                    return Ok(Some(packet));
                } else if !state.read_on()? {
                    state.flush_all(waker)?;
                    break;
                }
            }
            Ok(None)
        })
        .await
    }

    /// Sends on what has been admitted, although a packet still waits. It does nothing if the rest
    /// could then never follow.
    pub async fn flush_early(&self) -> Result<(), Interruption> {
        self.flush_from_root(|state| state.read_on().map(|_| !state.is_ending())).await
    }

    /// Sends on what has been admitted, as the last thing that the broker gets.
    pub async fn flush_last(&self) {
        // That is still right after bad input, which is what interrupts most connections.
        self.0
            .borrow_mut()
            .interruption
            .take_if(|it| !matches!(it, Interruption::Closed | Interruption::Failed));
        self.flush_from_root(|_| Ok(true)).await.ok();
    }

    /// The return from a callback would leave no way to send the rest.
    async fn flush_from_root(
        &self,
        is_wanted: impl Fn(&mut State) -> Result<bool, Interruption>,
    ) -> Result<(), Interruption> {
        self.until(false, |state, waker| match state.access {
            _ if !state.link.session.has_output() => Ok(Some(())),
            _ if state.access == Access::InCallback || state.is_being_resumed() => {
                waker.wake_by_ref();
                Ok(None)
            }
            Access::Paused => {
                if is_wanted(state)? {
                    state.flush().map(Some)
                } else {
                    Ok(Some(()))
                }
            }
            Access::InCallback | Access::None => Ok(Some(())),
        })
        .await
    }

    /// For while a packet waits: keeps the client's acknowledgements flowing past it.
    pub async fn pass_replies(&self, pings_too: bool) -> Result<Infallible, Interruption> {
        loop {
            self.until(false, |state, _| {
                if state.link.heap_bytes() < MAX_READ_AHEAD {
                    state.read_on()?;
                }
                let session = &mut state.link.session;
                let is_accepted = session.handshake() == Handshake::Accepted;
                Ok((is_accepted && session.let_replies_overtake(pings_too)).then_some(()))
            })
            .await?;
            self.flush_early().await?;
        }
    }

    /// Waits for something that the broker's packets decide, which may be the last that it sends.
    pub async fn until_broker<T>(
        &self,
        check: impl Fn(&Session) -> Option<T>,
    ) -> Result<T, Interruption> {
        let found = self.until(true, |state, _| Ok(check(&state.link.session))).await;
        self.0.borrow_mut().watches_broker = false;
        found.or_else(|interruption| check(&self.session()).ok_or(interruption))
    }

    /// Waits for the root context, because a close in a callback loses what that has written.
    pub async fn close(&self) {
        poll_fn(|task| match self.0.borrow().access {
            Access::InCallback => {
                task.waker().wake_by_ref();
                Poll::Pending
            }
            Access::None | Access::Paused => Poll::Ready(()),
        })
        .await;
        self.0.borrow().pipe().iter().for_each(Pipe::close);
    }

    /// For an upgrade that was refused. The response passes as it is, and nothing of the client's.
    pub fn abandon(&self) {
        let mut state = self.0.borrow_mut();
        state.interruption = Some(Interruption::Closed);
        state.waker.iter().for_each(Waker::wake_by_ref);
    }

    /// For its properties. `None` once it is closed.
    pub fn http(&self) -> Option<Http> {
        let state = self.0.borrow();
        Http::of((state.interruption != Some(Interruption::Closed)).then_some(state.id)?)
    }

    async fn until<T>(
        &self,
        watches_broker: bool,
        mut check: impl FnMut(&mut State, &Waker) -> Result<Option<T>, Interruption>,
    ) -> Result<T, Interruption> {
        poll_fn(|task| {
            let state = &mut *self.0.borrow_mut();
            state.waker.get_or_insert_with(|| task.waker().clone());
            state.watches_broker |= watches_broker;
            let found = state.interruption.map_or_else(|| check(state, task.waker()), Err);
            found.transpose().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Proxy for Connection {
    fn metadata(&self, path: &[&str]) -> Option<Value> {
        metadata::find(&undocumented::typed_metadata(&self.http()?), path)
    }

    fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>> {
        self.http()?.connection(fact)
    }
}
