//! What one connection is waiting for, and since when.

use std::{
    collections::HashMap,
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use http::Version;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

#[derive(Clone)]
pub struct Activity(Arc<Mutex<State>>);

struct State {
    /// Each open request, and since when its client has owed a body or left the reply unread.
    requests: HashMap<u64, Option<Instant>>,
    next_id: u64,
    /// When the headers that are now arriving began.
    head_since: Option<Instant>,
    last_request_ended: Instant,
    /// HTTP/2 has traffic between requests, so there a byte does not mean that one has begun.
    is_http2: bool,
}

/// A request is open until this is dropped.
pub struct OpenRequest(Activity, u64);

impl Activity {
    pub fn new() -> Self {
        let now = Instant::now();
        Self(Arc::new(Mutex::new(State {
            requests: HashMap::new(),
            next_id: 0,
            head_since: Some(now),
            last_request_ended: now,
            is_http2: false,
        })))
    }

    pub fn open_request(&self, version: Version) -> OpenRequest {
        let mut state = self.lock();
        let id = state.next_id;
        state.next_id += 1;
        state.requests.insert(id, None);
        (state.head_since, state.is_http2) = (None, version == Version::HTTP_2);
        OpenRequest(self.clone(), id)
    }

    /// The longest that the client has kept the service waiting for something that it still owes.
    pub fn stalled_for(&self) -> Duration {
        let state = self.lock();
        let earliest = state.requests.values().chain([&state.head_since]).flatten().min();
        earliest.map_or(Duration::ZERO, Instant::elapsed)
    }

    pub fn idle_for(&self) -> Duration {
        let state = self.lock();
        if state.requests.is_empty() { state.last_request_ended.elapsed() } else { Duration::ZERO }
    }

    /// Whether any request is being worked on, or has waited for its client for less than `grace`.
    pub fn is_making_progress(&self, grace: Duration) -> bool {
        self.lock().requests.values().any(|since| since.is_none_or(|at| at.elapsed() < grace))
    }

    fn note_read(&self) {
        let mut state = self.lock();
        if state.requests.is_empty() && !state.is_http2 {
            state.head_since.get_or_insert_with(Instant::now);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl OpenRequest {
    pub fn wait_for_client(&self) {
        self.0.lock().requests.entry(self.1).or_default().get_or_insert_with(Instant::now);
    }

    pub fn stop_waiting(&self) {
        self.0.lock().requests.insert(self.1, None);
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.requests.remove(&self.1);
        state.last_request_ended = Instant::now();
    }
}

/// A socket that reports its reads. Hyper's own timeout for headers cannot tell a request that has
/// stalled from a connection that is idle.
pub struct WatchedSocket(pub TcpStream, pub Activity);

impl AsyncRead for WatchedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.0).poll_read(context, buffer);
        if read.is_ready() {
            self.1.note_read();
        }
        read
    }
}

impl AsyncWrite for WatchedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, slices)
    }

    /// Otherwise hyper would copy a reply, and its request would end before it was sent.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
