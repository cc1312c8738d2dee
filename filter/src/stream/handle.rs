//! The state that a stream's callbacks and its task share.
//!
//! A callback records its event and polls the task at once. So whatever the task decides on hearing
//! of an event still applies to that event.

use std::{cell::RefCell, future::poll_fn, rc::Rc, task::Poll};

use super::{
    event::{Event, Flow},
    request_state::RequestState,
    response_state::ResponseState,
};
use crate::{
    host::{
        abi::{ContextId, Side},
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
        let state = State { request, response, in_callback: None, closed: false, body_budget };
        Self { id, state: Rc::new(state.into()) }
    }

    pub fn on_event(&self, side: Side, event: Event, poll_task: impl FnOnce()) -> Flow {
        if let Some(http) = self.http() {
            let state = &mut *self.state.borrow_mut();
            match side {
                Side::Request => state.request.record(&http, event),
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
