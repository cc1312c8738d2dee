//! A local reply that must arrive exactly.
//!
//! Envoy adds the route's headers to a local reply, makes up a type or a gRPC status, and lets
//! `local_reply_config` rewrite all of it. So the filter sends a placeholder, and puts the answer in
//! its place as it passes back through the filter.
//!
//! Source: `sendLocalReplyViaFilterChain` in Envoy's `filter_manager.cc`.

use std::fmt::NumBuffer;

use weir_core::http::{Answer, Headers, names};

use crate::host::{abi::Side, http::Http};

/// Whether an answer already has the headers that its route adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteHeaders {
    Included,
    /// It has those made for another request, which may name that request or its user.
    Outdated,
    Missing,
}

pub struct Exact {
    pub answer: Answer,
    pub route_headers: RouteHeaders,
    pub is_for_head: bool,
}

impl Exact {
    /// A mapper can empty the placeholder, and no body can be added to a response that has ended.
    /// The client would wait for one, so it gets an error.
    pub fn fail_if_bodiless(&mut self, has_ended: bool) {
        if has_ended && !self.answer.body.is_empty() && !self.is_for_head {
            log::error!(
                "weir: `local_reply_config` has removed the body of a {}",
                self.answer.status
            );
            self.answer = Answer::new(502, Headers::default(), Vec::new());
        }
    }

    pub fn put_headers_in_place(&self, http: &Http) {
        let Answer { status, headers: own, body, .. } = &self.answer;
        let mut headers =
            Headers::from_iter([(":status", status.format_into(&mut NumBuffer::new()))]);
        if !matches!(status, 204 | 304) && !own.has("grpc-status") {
            headers.add("content-length", body.len().format_into(&mut NumBuffer::new()));
        }
        headers.append(own);
        if self.route_headers != RouteHeaders::Included {
            let mut fresh = http.headers(Side::Response);
            fresh.retain(|name| match self.route_headers {
                RouteHeaders::Missing => !headers.has(name) && !is_made_up(name),
                _ => {
                    own.all(name).count() == 1
                        && !is_made_up(name)
                        && !names::describes_document(name)
                }
            });
            headers.retain(|name| !fresh.has(name));
            headers.append(&fresh);
        }
        http.set_headers(Side::Response, &headers);
    }
}

fn is_made_up(name: &str) -> bool {
    name.starts_with("content-") || name.starts_with("grpc-")
}
