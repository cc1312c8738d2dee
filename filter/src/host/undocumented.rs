//! Hostcalls that rest on what the host does, and not on what the ABI promises.
//!
//! Each names the upstream source that it relies on. `docs/architecture.md` lists them with their
//! tests, beside the few that concern the order of callbacks and so belong to other layers.

use std::{cell::RefCell, rc::Rc};

use weir_core::http::Headers;

use super::{
    abi::{ContextId, LocalReply, QueueId, Transport, checked},
    context,
    http::Http,
    seam::host,
    vm,
};

/// A version that no stored value has. A write with it succeeds only while the key is absent,
/// because the host compares versions only for a key that exists.
///
/// Source: `SharedData::set` in proxy-wasm-cpp-host.
pub(super) const ONLY_IF_ABSENT: u32 = u32::MAX;

/// Makes the running callback pause with no buffering: a headers callback holds the body back with
/// flow control, and a body callback drops its chunk. The SDK has no such `Action`. But the host
/// chooses it for any callback that sends a local reply, and a root context's reply goes nowhere.
///
/// Source: `send_local_response` and `convertVmCallResultTo…Status` in proxy-wasm-cpp-host, and
/// `Context::sendLocalResponse` in Envoy.
pub fn stop_without_buffering(root: ContextId) {
    let reply =
        LocalReply { status: 200, headers: &Headers::default(), body: &[], grpc_status: None };
    if context::enter(root) {
        checked("stop without buffering", host().send_local_reply(&reply));
    }
}

/// Makes a property outlast an internal redirect, which starts the filter chain afresh.
///
/// Source: `declare_property` in Envoy's `wasm/foreign.cc`.
pub fn keep_property_across_redirects(name: &str) {
    // A `DeclarePropertyArguments` message with the name, and the span `DownstreamRequest`.
    let arguments = [&[0x0a, name.len() as u8], name.as_bytes(), &[0x28, 1]].concat();
    checked("declare a property", host().call_foreign_function("declare_property", &arguments));
}

/// For a stream that ends with no response: the status that Envoy is following as an internal
/// redirect, if that is why it ends. Envoy records both before it destroys the old filters.
///
/// Source: `ActiveStreamDecoderFilter::recreateStream` in Envoy.
pub fn followed_redirect(http: &Http) -> Option<u16> {
    let status = || http.number_property(&["response", "code"]).unwrap_or_default() as u16;
    (http.response_details() == "internal_redirect").then(status)
}

/// All dynamic metadata, as an `envoy.config.core.v3.Metadata` message. A single value would come
/// without its type.
///
/// Source: `serializeValue` in Envoy's `wasm/context.cc`.
pub fn typed_metadata(http: &Http) -> Vec<u8> {
    http.property(&["metadata"]).unwrap_or_default()
}

/// Of the context that is being created. The ABI does not say, but only a request has a protocol.
///
/// Source: `RequestWrapper` in Envoy's `expr/context.cc`.
pub fn new_context_transport() -> Transport {
    host().property(&["request", "protocol"]).map_or(Transport::Tcp, |_| Transport::Http)
}

/// Whether this Envoy loses the chunk that follows a resume in mid-body, unless that is paused too.
///
/// Source: `buffering_request_body_` in Envoy's `wasm/context.cc`, and envoy#46841.
pub fn loses_chunk_after_resume(http: &Http) -> bool {
    let number =
        |name| http.number_property(&["xds", "node", "user_agent_build_version", "version", name]);
    let first_sound_patch = match number("minor_number") {
        Some(40..) => return false,
        Some(39) => 1,
        Some(38) => 4,
        Some(37) => 6,
        Some(36) => 10,
        _ => return true,
    };
    number("patch") < Some(first_sound_patch)
}

/// The names of shared queues that this VM no longer uses. A queue cannot be deleted, so a new
/// config takes over an old one's.
pub type SpareQueues = Rc<RefCell<Vec<String>>>;

/// Gets the root context a callback in this turn of Envoy's event loop, with no timer. It is a
/// shared queue, and the host calls back whichever root registered a queue last.
///
/// Source: `SharedQueue::registerQueue` and `SharedQueue::enqueue` in proxy-wasm-cpp-host.
pub struct RootWaker {
    name: String,
    queue: QueueId,
    spare: SpareQueues,
}

impl RootWaker {
    pub fn new(spare: SpareQueues) -> Option<Self> {
        let reused = spare.borrow_mut().pop();
        let name = reused.or_else(|| Some(format!("weir/{:x}", vm::random()?)))?;
        let queue = checked("register a queue", host().register_queue(&name))?;
        Some(Self { name, queue, spare })
    }

    pub fn wake(&self) {
        checked("enqueue", host().enqueue(self.queue));
        // The callback is already posted, so the queue need not hold anything.
        checked("dequeue", host().dequeue(self.queue));
    }
}

impl Drop for RootWaker {
    fn drop(&mut self) {
        self.spare.borrow_mut().push(std::mem::take(&mut self.name));
    }
}
