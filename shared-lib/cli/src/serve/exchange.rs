//! One request and its reply, counted in bytes from the first of the body until the last is sent.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Poll, ready},
};

use axum::{
    BoxError, Router,
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tower_service::Service;
use weir_native::budgets::{Budget, Room};

use super::{activity::OpenRequest, problem::Problem};

const ALL_BODIES_BYTES: usize = 256 << 20;
const ALL_REPLIES_BYTES: usize = 128 << 20;
/// Envoy buffers a reply whole.
const REPLY_BYTES: usize = 8 << 20;

/// The routes, behind the budgets that all their requests share.
#[derive(Clone)]
pub struct Exchanges {
    routes: Router,
    bodies: Budget,
    replies: Budget,
}

/// Every request has this as an extension. Work that outlasts its handler keeps a clone.
#[derive(Clone)]
pub struct Rooms {
    body: Room,
    pub reply: Room,
}

struct Exchange {
    request: OpenRequest,
    rooms: Rooms,
    body_is_refused: AtomicBool,
}

/// Part of a reply. Hyper drops it once it is sent, and only that ends the exchange.
struct Unsent {
    bytes: Bytes,
    _exchange: Arc<Exchange>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Exchanges {
    pub fn new(routes: Router) -> Self {
        let replies = Budget::new(ALL_REPLIES_BYTES).per_room(REPLY_BYTES);
        Self { routes, bodies: Budget::new(ALL_BODIES_BYTES), replies }
    }

    pub async fn answer(
        mut self,
        mut request: Request<Incoming>,
        open: OpenRequest,
    ) -> Result<Response, Infallible> {
        let rooms = Rooms { body: self.bodies.room(), reply: self.replies.room() };
        request.extensions_mut().insert(rooms.clone());
        let exchange = Arc::new(Exchange { request: open, rooms, body_is_refused: false.into() });

        let mut response =
            self.routes.call(request.map(|it| counted(it, exchange.clone()))).await?;
        if exchange.body_is_refused.load(Relaxed) {
            metrics::counter!("weir_no_room_total", "kind" => "body").increment(1);
            response = Problem::from(weir_native::Error::from(weir_native::ErrorKind::NoRoom))
                .into_response();
        }
        exchange.request.wait_for_client();
        let hold = move |bytes| Bytes::from_owner(Unsent { bytes, _exchange: exchange.clone() });
        Ok(response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&hold)))))
    }
}

/// Bytes count as they arrive, so a length that is only announced takes nothing from others.
fn counted(body: Incoming, exchange: Arc<Exchange>) -> Body {
    let mut chunks = body.into_data_stream();
    Body::from_stream(stream::poll_fn(move |context| {
        exchange.request.wait_for_client();
        Poll::Ready(match ready!(chunks.poll_next_unpin(context)) {
            Some(Ok(chunk)) if !exchange.rooms.body.take(chunk.len()) => {
                exchange.body_is_refused.store(true, Relaxed);
                Some(Err(BoxError::from(weir_native::Error::from(weir_native::ErrorKind::NoRoom))))
            }
            Some(chunk) => Some(chunk.map_err(BoxError::from)),
            None => {
                exchange.request.stop_waiting();
                None
            }
        })
    }))
}
