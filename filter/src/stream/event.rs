//! What Envoy tells the filter about a stream, and what the filter says back.

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Headers {
        end: bool,
    },
    /// `buffered` also counts what Envoy holds from earlier pauses.
    Body {
        buffered: usize,
        end: bool,
    },
    Trailers,
    /// The stream is over, perhaps because the client hung up.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Pause,
    /// On headers: pause, and take no body until resumed. On a body: pause, and drop this chunk.
    StopAll,
    /// Pause, and resume from the root context.
    Relay,
}
