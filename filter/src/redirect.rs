//! Keeps a request one request when Envoy redirects it internally.
//!
//! Envoy then ends the stream and runs the filter chain again on a new one. The old stream leaves
//! what it did in a property that outlasts it, and that no client can write.

use serde::{Deserialize, Serialize};
use weir_core::{
    config::Config,
    http::{Headers, Request},
    wire,
};

use crate::{idempotency::Running, stream::Stream};

/// What the request's streams have done so far.
#[derive(Default, Serialize, Deserialize)]
pub struct Progress {
    /// The limits that it has been charged to.
    pub charged: Vec<String>,
    /// What those add to the response.
    pub limit_headers: Headers,
    pub running: Option<Running>,
}

pub fn property(config: &Config) -> String {
    ["weir.redirect.", &config.namespace].concat()
}

/// Envoy adds this header on a redirect. A client may too, so it only says where to look.
pub fn may_continue(request: &Request) -> bool {
    request.headers.has("x-envoy-original-url")
}

impl Progress {
    pub fn inherit(config: &Config, stream: &Stream, request: &Request) -> Option<Self> {
        let http = stream.http().filter(|_| may_continue(request))?;
        wire::decode(&http.property(&[&property(config)])?).ok()
    }

    pub fn hand_over(&self, config: &Config, stream: &Stream) {
        stream.set_last_property(&property(config), &wire::encode(self));
    }
}
