//! What the filter asks of its host: the part of proxy-wasm and WASI that it uses, in safe types.

use std::time::Duration;

use weir_core::{
    http::{Headers, grpc},
    time::{Instant, WallTime},
};

pub type ContextId = u32;
pub type CalloutId = u32;
pub type MetricId = u32;
pub type QueueId = u32;

/// A hostcall's status other than success, by its number in the ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    pub const NOT_FOUND: Self = Self(1);
    pub const BAD_ARGUMENT: Self = Self(2);
    pub const CAS_MISMATCH: Self = Self(8);
}

pub type Result<T> = std::result::Result<T, Status>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Request,
    Response,
}

/// Whose headers, body or trailers are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    Stream(Side),
    /// The reply to a callout, while it is being delivered.
    CalloutReply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Body(Message),
    /// A network filter's data: from the client, or to it.
    Data(Side),
}

/// Which kind of filter a context belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Http,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Map {
    Headers(Message),
    Trailers(Message),
}

pub struct LocalReply<'r> {
    pub status: u16,
    pub headers: &'r Headers,
    /// With `grpc_status`, this is the status message.
    pub body: &'r [u8],
    pub grpc_status: Option<grpc::Code>,
}

#[derive(Clone)]
pub struct Callout {
    pub cluster: String,
    /// Envoy ends the call by then, with a 504 of its own.
    pub timeout: Duration,
    /// Their values must be UTF-8, because the SDK sends only text.
    pub headers: Headers,
    pub body: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    Counter,
    Gauge,
}

/// A value in shared data.
pub struct Versioned {
    pub value: Vec<u8>,
    pub version: u32,
}

/// Calls act on the effective context: the one whose callback is running, until
/// [`Host::set_effective_context`] names another.
pub trait Host {
    fn set_effective_context(&self, context: ContextId) -> Result<()>;
    /// Lets Envoy delete a root context that had asked to stay.
    fn done(&self) -> Result<()>;
    /// A period of zero stops the ticks.
    fn set_tick_period(&self, period: Duration) -> Result<()>;
    fn call_foreign_function(&self, name: &str, arguments: &[u8]) -> Result<()>;

    fn monotonic_time(&self) -> Result<Instant>;
    fn wall_time(&self) -> Result<WallTime>;
    fn random(&self) -> Result<u128>;
    /// `NAME=VALUE` entries, each ended by a NUL.
    fn environment(&self) -> Result<Vec<u8>>;

    fn map(&self, map: Map) -> Result<Headers>;
    fn set_headers(&self, side: Side, headers: &Headers) -> Result<()>;
    fn header(&self, side: Side, name: &str) -> Result<Option<Vec<u8>>>;
    /// `None` removes it.
    fn set_header(&self, side: Side, name: &str, value: Option<&[u8]>) -> Result<()>;
    fn add_header(&self, side: Side, name: &str, value: &[u8]) -> Result<()>;
    fn buffer(&self, buffer: Buffer, start: usize, length: usize) -> Result<Vec<u8>>;
    /// Replaces all that Envoy has buffered.
    fn set_buffer(&self, buffer: Buffer, bytes: &[u8]) -> Result<()>;
    fn property(&self, path: &[&str]) -> Option<Vec<u8>>;
    fn set_property(&self, name: &str, value: &[u8]) -> Result<()>;

    /// This and the next two take effect once the running callback has returned.
    fn resume_client(&self, transport: Transport) -> Result<()>;
    fn close(&self, transport: Transport) -> Result<()>;
    fn send_local_reply(&self, reply: &LocalReply) -> Result<()>;
    /// An error means that nothing was sent, and that no callback follows.
    fn start_callout(&self, callout: &Callout) -> Result<CalloutId>;

    fn shared_data(&self, key: &str) -> Result<Option<Versioned>>;
    /// With a version, this fails if the key holds a value of another.
    fn set_shared_data(&self, key: &str, value: &[u8], version: Option<u32>) -> Result<()>;
    fn register_queue(&self, name: &str) -> Result<QueueId>;
    /// Adds an empty message.
    fn enqueue(&self, queue: QueueId) -> Result<()>;
    fn dequeue(&self, queue: QueueId) -> Result<()>;

    fn define_metric(&self, kind: MetricKind, name: &str) -> Result<MetricId>;
    fn add_to_metric(&self, metric: MetricId, amount: i64) -> Result<()>;
}

/// The value of a call that is expected to succeed. A failure is logged, and gives `None`.
pub(super) fn checked<T>(call: &str, result: Result<T>) -> Option<T> {
    #[cold]
    fn report(call: &str, Status(status): Status) {
        log::error!("weir: Envoy refused to {call}, with status {status}");
    }
    result.map_err(|status| report(call, status)).ok()
}
