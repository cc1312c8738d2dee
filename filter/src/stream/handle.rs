//! The state that a stream's callbacks and its task share.
//!
//! A callback records its event and polls the task at once. So whatever the task decides on hearing
//! of an event still applies to that event.

use std::{cell::RefCell, future::poll_fn, rc::Rc, task::Poll};

use weir_core::mqtt::Link;

use super::{
    connection::Connection,
    event::{Event, Flow},
    request_state::RequestState,
    response_state::ResponseState,
};
use crate::{
    host::{
        abi::{ContextId, Side, Transport},
        http::Http,
    },
    runtime::Budget,
};

pub(super) struct State {
    pub request: RequestState,
    pub response: ResponseState,
    /// The side whose callback is running. Its return value resumes it, and no hostcall may.
    pub in_callback: Option<Side>,
    pub closed: bool,
    pub body_budget: Budget,
    /// Takes both bodies, once the stream is a WebSocket that may carry MQTT.
    tunnel: Option<Connection>,
}

#[derive(Clone)]
pub struct Stream {
    id: ContextId,
    pub(super) state: Rc<RefCell<State>>,
}

impl Stream {
    pub fn new(id: ContextId, body_budget: Budget) -> Self {
        let (request, response) =
            (RequestState::new(&body_budget), ResponseState::new(&body_budget));
        let state = State {
            request,
            response,
            in_callback: None,
            closed: false,
            body_budget,
            tunnel: None,
        };
        Self { id, state: Rc::new(state.into()) }
    }

    pub fn on_event(&self, side: Side, mut event: Event, poll_task: impl FnOnce()) -> Flow {
        let tunnel = self.state.borrow().tunnel.clone();
        match (tunnel, event) {
            (Some(tunnel), Event::Body { .. } | Event::Trailers) => {
                return tunnel.on_event(side, event, poll_task);
            }
            (Some(tunnel), Event::Closed) => drop(tunnel.on_event(side, event, || {})),
            _ => {}
        }
        if let Some(http) = self.http() {
            let state = &mut *self.state.borrow_mut();
            match side {
                Side::Request => state.request.record(&http, &mut event),
                Side::Response => {
                    state.request.give_up_if_held();
                    state.response.record(&http, event);
                }
            }
            (state.in_callback, state.closed) = (Some(side), matches!(event, Event::Closed));
        }
        poll_task();
        let mut state = self.state.borrow_mut();
        state.in_callback = None;
        match side {
            Side::Request => state.request.flow(event),
            Side::Response => state.response.flow(event),
        }
    }

    /// Must come before the request is forwarded, since a client need not wait for the upgrade.
    pub fn open_tunnel(&self, link: Link) -> Connection {
        let mut state = self.state.borrow_mut();
        let connection = Connection::new(self.id, Transport::Http, link, &state.body_budget);
        state.tunnel.insert(connection).clone()
    }

    /// Waits until Envoy is done with the stream.
    pub async fn closed(&self) {
        self.until(|state| state.closed.then_some(())).await;
    }

    /// `None` once the stream is over.
    pub fn http(&self) -> Option<Http> {
        if self.state.borrow().closed { None } else { Http::of(self.id) }
    }

    /// Sets a property in the callback that ends the stream, when [`Self::http`] gives `None`.
    pub fn set_last_property(&self, name: &str, value: &[u8]) {
        Http::of(self.id).inspect(|http| http.set_property(name, value));
    }

    /// It needs no waker, because the task is polled after each of its stream's events.
    pub(super) async fn until<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|_| check(&mut self.state.borrow_mut()).map_or(Poll::Pending, Poll::Ready)).await
    }
}
