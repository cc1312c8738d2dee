//! Keeps a request one request when Envoy redirects it internally.
//!
//! Envoy then ends the stream and runs the filter chain again on a new one. The old stream leaves
//! what it did in a property that outlasts it, and that no client can write.

use serde::{Deserialize, Serialize};
use weir_core::{
    http::{Headers, Request},
    wire,
};

use crate::{
    guards::idempotency::HeldClaim,
    host::undocumented,
    stream::{Exchange, Stream},
};

/// What the request's streams have done so far.
#[derive(Default, Serialize, Deserialize)]
pub struct Progress {
    /// The limits that it has been charged to.
    pub charged: Vec<String>,
    /// What those add to the response.
    pub limit_headers: Headers,
    pub claim: Option<Box<HeldClaim>>,
}

/// Envoy adds this header on a redirect. A client may too, so it only says where to look.
pub fn may_be_redirected(request: &Request) -> bool {
    request.headers.has("x-envoy-original-url")
}

pub struct Handover {
    property: String,
}

impl Handover {
    pub fn new(namespace: &str) -> Self {
        let property = ["weir.redirect.", namespace].concat();
        undocumented::keep_property_across_redirects(&property);
        Self { property }
    }

    pub fn give(&self, stream: &Stream, progress: &Progress) {
        stream.set_last_property(&self.property, &wire::encode(progress));
    }

    /// `None` for a request's first stream.
    pub fn take(&self, exchange: &Exchange) -> Option<Progress> {
        let http = exchange.stream.http().filter(|_| may_be_redirected(&exchange.request))?;
        wire::decode(&http.property(&[&self.property])?).ok()
    }
}
