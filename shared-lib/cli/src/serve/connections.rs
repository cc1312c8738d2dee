//! Accepts connections, and closes those whose clients stall.

use std::{pin::pin, time::Duration};

use axum::{Router, serve::Listener};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    activity::{Activity, WatchedSocket},
    exchange::Exchanges,
};

/// Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 4096;
const MAX_HEAD_BYTES: usize = 128 << 10;
/// For each of: sending the headers, sending the body, reading the reply, and answering a ping.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a proxy's, so that the proxy closes first and no batch meets a closing connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(130);
/// What is left to a client once its connection is closing.
const CLOSING_GRACE: Duration = Duration::from_secs(2);
/// After the signal to stop, requests that are still being worked on get this long.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Serves until `stop`, and then until the requests that are open have been answered.
pub async fn serve(mut listener: TcpListener, routes: Router, stop: impl Future<Output = ()>) {
    let (exchanges, mut stop) = (Exchanges::new(routes), pin!(stop));
    let (stopping, mut connections) = (watch::Sender::new(()), JoinSet::new());
    loop {
        tokio::select! {
            () = &mut stop => break,
            Some(_) = connections.join_next() => {}
            // Unlike the listener's own, this pauses and tries again after an error.
            (socket, _) = Listener::accept(&mut listener), if connections.len() < MAX_CONNECTIONS => {
                connections.spawn(serve_one(socket, exchanges.clone(), stopping.subscribe()));
            }
        }
    }
    drop((listener, stopping));
    let all_closed = async { while connections.join_next().await.is_some() {} };
    if timeout(SHUTDOWN_TIMEOUT, all_closed).await.is_err() {
        tracing::warn!(connections = connections.len(), "stopping with requests still open");
    }
}

async fn serve_one(socket: TcpStream, exchanges: Exchanges, mut stopping: watch::Receiver<()>) {
    let _ = socket.set_nodelay(true);
    let activity = Activity::new();
    let answer = service_fn(|request: http::Request<_>| {
        let open = activity.open_request(request.version());
        exchanges.clone().answer(request, open)
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEAD_BYTES);
    // A client that has stalled within a frame cannot answer a ping.
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(CLIENT_TIMEOUT)
        .keep_alive_timeout(CLIENT_TIMEOUT);
    let socket = TokioIo::new(WatchedSocket(socket, activity.clone()));
    let mut connection = pin!(builder.serve_connection(socket, answer));

    tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = stopping.changed() => {}
        () = until(|| activity.idle_for() >= IDLE_TIMEOUT) => {}
        () = until(|| activity.stalled_for() >= CLIENT_TIMEOUT) => {
            metrics::counter!("weir_stalled_clients_total").increment(1);
        }
    }
    // On HTTP/2, other requests share the connection with the one that stalled.
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = until(|| !activity.is_making_progress(CLOSING_GRACE)) => {}
    }
}

async fn until(holds: impl Fn() -> bool) {
    loop {
        sleep(CHECK_EVERY).await;
        if holds() {
            return;
        }
    }
}
