//! One HTTP stream, as its task sees it: something to await, forward or answer.
//!
//! Envoy's callbacks update the state here and poll the task at once, so whatever the task decides
//! on hearing of an event still applies to that event.

mod body;
mod exact;
mod request;
mod response;

use std::{cell::RefCell, future::poll_fn, rc::Rc, task::Poll};

pub use body::{Body, Overflow};
pub use exact::RouteHeaders;
pub use response::{Ending, Watch};

use crate::host::{
    ContextId,
    http::{Http, Side},
};

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Headers {
        end: bool,
    },
    /// `buffered` counts what Envoy holds from earlier pauses too.
    Body {
        buffered: usize,
        end: bool,
    },
    Trailers,
    /// The stream is over, perhaps because the client hung up.
    Closed,
}

/// What a callback tells Envoy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Pause,
    /// On headers: pause, and take no body until resumed. On a body: pause, and drop this chunk.
    StopAll,
    /// Pause, and call [`Stream::relay`] from the root context.
    Relay,
}

#[derive(Default)]
struct State {
    request: request::State,
    response: response::State,
    /// The side whose callback is running. Its return value resumes it, and no hostcall may.
    in_callback: Option<Side>,
    closed: bool,
}

#[derive(Clone)]
pub struct Stream {
    id: ContextId,
    state: Rc<RefCell<State>>,
}

impl Stream {
    pub fn new(id: ContextId) -> Self {
        Self { id, state: Rc::default() }
    }

    pub fn on_event(&self, side: Side, event: Event, poll_task: impl FnOnce()) -> Flow {
        if let Some(http) = self.http() {
            let state = &mut *self.state.borrow_mut();
            match side {
                Side::Request => state.request.absorb(&http, event),
                Side::Response => {
                    // Envoy may answer by itself, and a second reply would crash it.
                    state.request.overtake();
                    state.response.absorb(&http, event);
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

    /// For the callback that ends the stream, when [`Self::http`] no longer gives it.
    pub fn set_last_property(&self, name: &str, value: &[u8]) {
        if self.state.borrow().in_callback.is_some() {
            Http::of(self.id).inspect(|http| http.set_property(name, value));
        }
    }

    /// It needs no waker, because the task is polled after each of its stream's events.
    async fn until<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|_| check(&mut self.state.borrow_mut()).map_or(Poll::Pending, Poll::Ready)).await
    }
}
