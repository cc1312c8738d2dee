//! The real host.
//!
//! Calls go through the SDK, except where it would panic at a status that Envoy can give, or takes
//! only text. Those are in [`imports`].

mod imports;
mod pairs;

use std::time::{Duration, UNIX_EPOCH};

use proxy_wasm::{
    hostcalls,
    types::{self, BufferType, MapType, MetricType},
};
use weir_core::{
    http::Headers,
    time::{Instant, WallTime},
};

use super::abi::{
    Buffer, Callout, CalloutId, ContextId, Host, LocalReply, Map, Message, MetricId, MetricKind,
    QueueId, Result, Side, Status, Transport, Versioned,
};

pub struct Envoy;

impl From<types::Status> for Status {
    fn from(status: types::Status) -> Self {
        Self(status as u32)
    }
}

fn map_type(map: Map) -> MapType {
    match map {
        Map::Headers(Message::Stream(Side::Request)) => MapType::HttpRequestHeaders,
        Map::Headers(Message::Stream(Side::Response)) => MapType::HttpResponseHeaders,
        Map::Headers(Message::CalloutReply) => MapType::HttpCallResponseHeaders,
        Map::Trailers(Message::Stream(Side::Request)) => MapType::HttpRequestTrailers,
        Map::Trailers(Message::Stream(Side::Response)) => MapType::HttpResponseTrailers,
        Map::Trailers(Message::CalloutReply) => MapType::HttpCallResponseTrailers,
    }
}

fn headers_of(side: Side) -> MapType {
    map_type(Map::Headers(Message::Stream(side)))
}

fn buffer_type(buffer: Buffer) -> BufferType {
    match buffer {
        Buffer::Body(Message::Stream(Side::Request)) => BufferType::HttpRequestBody,
        Buffer::Body(Message::Stream(Side::Response)) => BufferType::HttpResponseBody,
        Buffer::Body(Message::CalloutReply) => BufferType::HttpCallResponseBody,
        Buffer::Data(Side::Request) => BufferType::DownstreamData,
        Buffer::Data(Side::Response) => BufferType::UpstreamData,
    }
}

impl Host for Envoy {
    fn set_effective_context(&self, context: ContextId) -> Result<()> {
        Ok(hostcalls::set_effective_context(context)?)
    }

    fn done(&self) -> Result<()> {
        imports::done()
    }

    fn set_tick_period(&self, period: Duration) -> Result<()> {
        Ok(hostcalls::set_tick_period(period)?)
    }

    fn call_foreign_function(&self, name: &str, arguments: &[u8]) -> Result<()> {
        Ok(hostcalls::call_foreign_function(name, Some(arguments)).map(drop)?)
    }

    fn monotonic_time(&self) -> Result<Instant> {
        imports::monotonic_nanoseconds().map(|nanoseconds| Instant::from_micros(nanoseconds / 1000))
    }

    fn wall_time(&self) -> Result<WallTime> {
        let since_epoch = hostcalls::get_current_time()?.duration_since(UNIX_EPOCH);
        Ok(WallTime::after_epoch(since_epoch.unwrap_or_default()))
    }

    fn random(&self) -> Result<u128> {
        imports::random()
    }

    fn environment(&self) -> Result<Vec<u8>> {
        imports::environment()
    }

    fn map(&self, map: Map) -> Result<Headers> {
        pairs::decode(imports::map_pairs(map_type(map))?).ok_or(Status::BAD_ARGUMENT)
    }

    fn set_headers(&self, side: Side, headers: &Headers) -> Result<()> {
        imports::set_map_pairs(headers_of(side), &pairs::encode(headers))
    }

    fn header(&self, side: Side, name: &str) -> Result<Option<Vec<u8>>> {
        match imports::map_value(headers_of(side), name) {
            Err(Status::NOT_FOUND) => Ok(None),
            value => value.map(Some),
        }
    }

    fn set_header(&self, side: Side, name: &str, value: Option<&[u8]>) -> Result<()> {
        match value {
            Some(value) => imports::replace_map_value(headers_of(side), name, value),
            None => imports::remove_map_value(headers_of(side), name),
        }
    }

    fn add_header(&self, side: Side, name: &str, value: &[u8]) -> Result<()> {
        imports::add_map_value(headers_of(side), name, value)
    }

    fn buffer(&self, buffer: Buffer, start: usize, length: usize) -> Result<Vec<u8>> {
        imports::buffer(buffer_type(buffer), start, length)
    }

    fn set_buffer(&self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        imports::set_buffer(buffer_type(buffer), bytes)
    }

    fn property(&self, path: &[&str]) -> Option<Vec<u8>> {
        hostcalls::get_property(path.to_vec()).ok()?
    }

    fn set_property(&self, name: &str, value: &[u8]) -> Result<()> {
        imports::set_property(name, value)
    }

    fn resume_client(&self, transport: Transport) -> Result<()> {
        Ok(match transport {
            Transport::Http => hostcalls::resume_http_request(),
            Transport::Tcp => hostcalls::resume_downstream(),
        }?)
    }

    fn close(&self, transport: Transport) -> Result<()> {
        Ok(match transport {
            Transport::Http => hostcalls::reset_http_request(),
            Transport::Tcp => hostcalls::close_downstream(),
        }?)
    }

    fn send_local_reply(&self, reply: &LocalReply) -> Result<()> {
        let grpc_status = reply.grpc_status.map_or(-1, |code| code as i32);
        let headers = pairs::encode(reply.headers);
        imports::send_local_response(reply.status, &headers, reply.body, grpc_status)
    }

    fn start_callout(&self, callout: &Callout) -> Result<CalloutId> {
        let Callout { cluster, timeout, headers, body } = callout;
        let texts = headers.iter().map(|(name, value)| Some((name, str::from_utf8(value).ok()?)));
        let texts = texts.collect::<Option<_>>().ok_or(Status::BAD_ARGUMENT)?;
        Ok(hostcalls::dispatch_http_call(cluster, texts, Some(body), Vec::new(), *timeout)?)
    }

    fn shared_data(&self, key: &str) -> Result<Option<Versioned>> {
        let (value, version) = hostcalls::get_shared_data(key)?;
        Ok(version.map(|version| Versioned { value: value.unwrap_or_default(), version }))
    }

    fn set_shared_data(&self, key: &str, value: &[u8], version: Option<u32>) -> Result<()> {
        Ok(hostcalls::set_shared_data(key, Some(value), version)?)
    }

    fn register_queue(&self, name: &str) -> Result<QueueId> {
        Ok(hostcalls::register_shared_queue(name)?)
    }

    fn enqueue(&self, queue: QueueId) -> Result<()> {
        Ok(hostcalls::enqueue_shared_queue(queue, None)?)
    }

    fn dequeue(&self, queue: QueueId) -> Result<()> {
        Ok(hostcalls::dequeue_shared_queue(queue).map(drop)?)
    }

    fn define_metric(&self, kind: MetricKind, name: &str) -> Result<MetricId> {
        let kind = match kind {
            MetricKind::Counter => MetricType::Counter,
            MetricKind::Gauge => MetricType::Gauge,
        };
        Ok(hostcalls::define_metric(kind, name)?)
    }

    fn add_to_metric(&self, metric: MetricId, amount: i64) -> Result<()> {
        Ok(hostcalls::increment_metric(metric, amount)?)
    }
}
