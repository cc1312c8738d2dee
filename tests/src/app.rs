//! The application behind Envoy. It records what it receives, and tests assert on that record.
//!
//! It answers `{"run": N}`, with 201 to a POST and 200 to the rest. A request can ask for more:
//!
//! | Header | Effect |
//! |---|---|
//! | `x-reply-status: 500` | that status |
//! | `x-reply-header: name: value` | that header too; may be repeated |
//! | `x-reply-bytes: 1000` | a binary body of that size |
//! | `x-reply-trailer: value` | a trailer after the body |
//! | `x-reply-after: 300` | the answer waits that many milliseconds |
//! | `x-reply-when: released` | the answer waits for [`App::release`] |
//! | `x-reply-reset: true` | the connection is closed with no answer |

use std::{
    future::ready,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{net::TcpListener, sync::watch};

use crate::{eventually, free_address, grpc, sleep_ms};

#[derive(Clone, Debug)]
pub struct Received {
    pub method: String,
    /// With the query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Received {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

pub type Reply = http::Response<Bytes>;
type Handler = Arc<dyn Fn(Received) -> BoxFuture<'static, Reply> + Send + Sync>;

#[derive(Clone)]
pub struct App {
    pub address: SocketAddr,
    received: Arc<Mutex<Vec<Received>>>,
    handler: Arc<Mutex<Option<Handler>>>,
    released: watch::Sender<bool>,
}

impl App {
    pub async fn start() -> Self {
        let address = free_address();
        let listener = TcpListener::bind(address).await.unwrap();
        let (received, handler) = Default::default();
        let app = Self { address, received, handler, released: watch::Sender::new(false) };
        let served = app.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                _ = socket.set_nodelay(true);
                let app = served.clone();
                tokio::spawn(async move {
                    let service = service_fn(|request| app.clone().serve(request));
                    let mut server = auto::Builder::new(TokioExecutor::new());
                    // By default it refuses streams beyond 200, which Envoy turns into 503s.
                    server.http2().max_concurrent_streams(None);
                    _ = server.serve_connection_with_upgrades(TokioIo::new(socket), service).await;
                });
            }
        });
        app
    }

    /// Answers with this in place of `{"run": N}`. The `x-reply-*` headers still apply.
    pub fn handle<F>(&self, handler: impl Fn(Received) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        *self.handler.lock().unwrap() = Some(Arc::new(move |request| handler(request).boxed()));
    }

    /// Every request of which the application saw any byte.
    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    pub fn runs(&self) -> usize {
        self.received.lock().unwrap().len()
    }

    pub async fn until_runs(&self, count: usize) {
        eventually(&format!("the application has {count} requests"), async || self.runs() >= count)
            .await;
    }

    pub fn release(&self) {
        self.released.send_replace(true);
    }

    async fn serve(
        self,
        mut request: http::Request<Incoming>,
    ) -> anyhow::Result<http::Response<tonic::body::Body>> {
        let mut received = Received {
            method: request.method().to_string(),
            path: request.uri().path_and_query().map_or_default(ToString::to_string),
            headers: request.headers().clone(),
            body: Bytes::new(),
            trailers: None,
        };
        let run = {
            let mut all = self.received.lock().unwrap();
            all.push(received.clone());
            all.len()
        };
        if received.header("content-type") == Some("application/grpc") {
            self.wait_as_asked(&received).await;
            return Ok(grpc::serve(request, run).await);
        }
        if received.header("upgrade").is_some() {
            return echo_after_upgrade(&mut request);
        }
        let body = request.into_body().collect().await?;
        (received.trailers, received.body) = (body.trailers().cloned(), body.to_bytes());
        self.received.lock().unwrap()[run - 1] = received.clone();

        let handler = self.handler.lock().unwrap().clone();
        let mut reply = match handler {
            Some(handler) => handler(received.clone()).await,
            None => http::Response::builder()
                .status(if received.method == "POST" { 201 } else { 200 })
                .header("content-type", "application/json")
                .body(format!(r#"{{"run":{run}}}"#).into())?,
        };
        self.wait_as_asked(&received).await;
        anyhow::ensure!(received.header("x-reply-reset").is_none(), "reset as asked");
        shape_as_asked(&mut reply, &received)?;
        let trailers = received.header("x-reply-trailer").map(|value| {
            Ok(HeaderMap::from_iter([("x-trailer".parse().unwrap(), value.parse().unwrap())]))
        });
        Ok(reply.map(|body| match trailers {
            None => tonic::body::Body::new(Full::new(body)),
            trailers => tonic::body::Body::new(Full::new(body).with_trailers(ready(trailers))),
        }))
    }

    async fn wait_as_asked(&self, request: &Received) {
        if let Some(milliseconds) = request.header("x-reply-after") {
            sleep_ms(milliseconds.parse().unwrap()).await;
        }
        if request.header("x-reply-when").is_some() {
            _ = self.released.subscribe().wait_for(|released| *released).await;
        }
    }
}

fn shape_as_asked(reply: &mut Reply, request: &Received) -> anyhow::Result<()> {
    if let Some(status) = request.header("x-reply-status") {
        *reply.status_mut() = status.parse()?;
    }
    if let Some(bytes) = request.header("x-reply-bytes") {
        *reply.body_mut() = (0..bytes.parse::<usize>()?).map(|index| (index % 251) as u8).collect();
    }
    for line in request.headers.get_all("x-reply-header") {
        let mut halves = line.as_bytes().splitn(2, |&byte| byte == b':').map(<[u8]>::trim_ascii);
        let name = http::HeaderName::from_bytes(halves.next().unwrap_or_default())?;
        reply.headers_mut().append(name, halves.next().unwrap_or_default().try_into()?);
    }
    Ok(())
}

fn echo_after_upgrade(
    request: &mut http::Request<Incoming>,
) -> anyhow::Result<http::Response<tonic::body::Body>> {
    let upgrade = hyper::upgrade::on(request);
    tokio::spawn(async {
        let (mut reader, mut writer) = tokio::io::split(TokioIo::new(upgrade.await?));
        anyhow::Ok(tokio::io::copy(&mut reader, &mut writer).await?)
    });
    let switching = http::Response::builder().status(101).header("connection", "upgrade");
    Ok(switching.header("upgrade", "websocket").body(tonic::body::Body::empty())?)
}
