//! Keeps a request one request when Envoy redirects it internally.
//!
//! Envoy then ends the stream and runs the filter chain again on a new one. The old stream leaves
//! what it did in a property that outlasts it, and that no client can write.

use std::{cell::RefCell, rc::Rc, time::Duration};

use serde::{Deserialize, Serialize};
use weir_core::{
    config::Name,
    http::{Headers, Request},
    wire,
};

use crate::{
    guards::{idempotency::HeldClaim, limits::Held},
    host::undocumented,
    runtime::Runtime,
    stream::{Exchange, Stream},
};

/// A filter before Weir may keep the new stream waiting.
const KEEP_HOLDS_FOR: Duration = Duration::from_secs(2);

/// What the request's streams have done so far.
#[derive(Default, Serialize, Deserialize)]
pub struct Progress {
    /// The limits that it has been charged to.
    pub charged: Vec<Name>,
    /// What those add to the response.
    pub limit_headers: Headers,
    pub claim: Option<Box<HeldClaim>>,
    /// The new stream has only the end of the body.
    pub is_body_cut: bool,
    /// Its slots, and its charges that settle. They stay in this worker, under `parked_as`.
    #[serde(skip)]
    pub held: Vec<Held>,
    parked_as: [u8; 8],
}

/// Envoy adds this header on a redirect. A client may too, so it only says where to look.
pub fn may_be_redirected(request: &Request) -> bool {
    request.headers.has("x-envoy-original-url")
}

type Parked = RefCell<Vec<([u8; 8], Held)>>;

pub struct Handover {
    runtime: Rc<Runtime>,
    property: String,
    parked: Rc<Parked>,
}

impl Handover {
    pub fn new(runtime: Rc<Runtime>, namespace: &str) -> Self {
        let property = ["weir.redirect.", namespace].concat();
        undocumented::keep_property_across_redirects(&property);
        Self { runtime, property, parked: Rc::default() }
    }

    pub fn give(&self, stream: &Stream, mut progress: Progress) {
        let id = self.runtime.unique_id();
        if !progress.held.is_empty() {
            self.parked.borrow_mut().extend(progress.held.drain(..).map(|held| (id, held)));
            let (runtime, parked) = (self.runtime.clone(), self.parked.clone());
            self.runtime.executor.spawn(async move {
                runtime.timers.sleep(KEEP_HOLDS_FOR).await;
                unpark(&parked, id);
            });
        }
        stream.set_last_property(
            &self.property,
            &wire::encode(&Progress {
                parked_as: id,
                is_body_cut: stream.has_cut_copy(),
                ..progress
            }),
        );
    }

    /// `None` for a request's first stream.
    pub fn take(&self, exchange: &Exchange) -> Option<Progress> {
        let http = exchange.stream.http().filter(|_| may_be_redirected(&exchange.request))?;
        let progress: Progress = wire::decode(&http.property(&[&self.property])?).ok()?;
        Some(Progress { held: unpark(&self.parked, progress.parked_as), ..progress })
    }
}

fn unpark(parked: &Parked, id: [u8; 8]) -> Vec<Held> {
    parked.borrow_mut().extract_if(.., |(own, _)| *own == id).map(|(_, held)| held).collect()
}
