//! The headers of a local reply that must arrive exactly.
//!
//! Envoy would add the route's headers a second time, and make up a type or a gRPC status. So they
//! are put in place as the reply passes back through the filter.

use weir_core::http::Headers;

use crate::host::http::{Http, Side};

pub struct Exact {
    pub headers: Headers,
    pub is_grpc: bool,
}

impl Exact {
    /// One by one, which costs less than reading Envoy's headers and writing them all back.
    pub fn put_in_place(&self, http: &Http) {
        let made_up: &[&str] = if self.is_grpc {
            &["content-type", "grpc-status", "grpc-message"]
        } else {
            &["content-type"]
        };
        for name in made_up.iter().filter(|name| !self.headers.has(name)) {
            http.set_header(Side::Response, name, None);
        }
        let mut written = Vec::with_capacity(self.headers.iter().len());
        for (name, value) in self.headers.iter() {
            if written.contains(&name) {
                http.add_header(Side::Response, name, value);
            } else {
                http.set_header(Side::Response, name, Some(value));
                written.push(name);
            }
        }
    }
}
