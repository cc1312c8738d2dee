//! Checks that Envoy can hold the bodies that the filter waits for.

use weir_core::config::{Policy, TagSource};

use super::{
    installed::InstalledFilter,
    report::{Fault, Level::Problem},
};

/// Envoy's own, for a listener.
pub const DEFAULT_BYTES: usize = 1 << 20;

/// Envoy holds a body until the filter's verdict, and answers 413 if it has no room.
pub fn needed_bytes(config: &Policy) -> usize {
    let for_tags = config.tags.values().filter_map(|tag| match tag.source {
        TagSource::Body { max_bytes, .. } => Some(max_bytes),
        _ => None,
    });
    config.idempotency.iter().map(|rule| rule.max_body.0).chain(for_tags).max().unwrap_or(0)
}

pub fn check(filter: &InstalledFilter) -> Fault {
    let needed = needed_bytes(filter.config);
    let for_http1 = filter.listener.per_connection_buffer_limit_bytes.unwrap_or(DEFAULT_BYTES);
    let for_http2 =
        filter.manager.http2_protocol_options.as_ref().and_then(|it| it.initial_stream_window_size);
    let limits = [
        ("the listener's `per_connection_buffer_limit_bytes`", Some(for_http1)),
        ("`http2_protocol_options.initial_stream_window_size`", for_http2),
    ];
    let (name, bytes) = limits
        .into_iter()
        .find_map(|(name, bytes)| Some((name, bytes.filter(|&it| it < needed)?)))?;
    let finding = format!(
        "{name} is {bytes}, so Envoy answers 413 to bodies within `max_body`; raise it to {needed}"
    );
    Some((Problem, finding))
}
