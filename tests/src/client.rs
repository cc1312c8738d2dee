//! An HTTP client whose calls read as one line: `client.post("/orders").key("k").body("{}").await`.

use std::{convert::Infallible, fmt, net::SocketAddr, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::{TIMEOUT, jwt};

pub(crate) type Body = UnsyncBoxBody<Bytes, Infallible>;

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    inner: legacy::Client<HttpConnector, Body>,
}

impl Client {
    /// It opens a connection for each call, so calls reach all of Envoy's workers.
    pub fn new(address: SocketAddr) -> Self {
        Self::build(address, |builder| builder.pool_max_idle_per_host(0))
    }

    /// The same server over connections that are kept, as for a flood. One call at a time stays on
    /// one worker.
    pub fn keep_alive(&self) -> Self {
        Self::build(self.address, |builder| builder)
    }

    pub fn http2(&self) -> Self {
        Self::build(self.address, |builder| builder.http2_only(true))
    }

    fn build(
        address: SocketAddr,
        set_up: impl Fn(&mut legacy::Builder) -> &mut legacy::Builder,
    ) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self {
            address,
            inner: set_up(&mut legacy::Client::builder(TokioExecutor::new())).build(connector),
        }
    }

    pub fn call(&self, method: &str, path: &str) -> Call {
        let head =
            http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        Call { client: self.clone(), head, body: Full::default().boxed_unsync() }
    }

    pub fn get(&self, path: &str) -> Call {
        self.call("GET", path)
    }

    pub fn post(&self, path: &str) -> Call {
        self.call("POST", path)
    }

    /// Opens a connection and writes these bytes, for what no client library would send.
    pub async fn raw(&self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        socket.write_all(bytes.as_ref()).await.unwrap();
        socket
    }
}

pub struct Call {
    client: Client,
    head: http::request::Builder,
    body: Body,
}

impl Call {
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.head = self.head.header(name, HeaderValue::from_bytes(value.as_ref()).unwrap());
        self
    }

    pub fn key(self, key: &str) -> Self {
        self.header("idempotency-key", key)
    }

    /// Sends a token with these claims.
    pub fn jwt(self, jwt_claims: Value) -> Self {
        self.header("authorization", format!("Bearer {}", jwt::token(jwt_claims)))
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: Full::new(body.into()).boxed_unsync(), ..self }
    }

    pub fn json(self, body: impl ToString) -> Self {
        self.header("content-type", "application/json").body(body.to_string())
    }

    /// Sends the body piece by piece, with no length.
    pub fn frames(self, frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> Self {
        Self { body: StreamBody::new(frames.map(Ok)).boxed_unsync(), ..self }
    }

    pub async fn try_send(self) -> Result<Response> {
        let exchange = async {
            let (head, body) =
                self.client.inner.request(self.head.body(self.body)?).await?.into_parts();
            Ok(Response {
                status: head.status.as_u16(),
                headers: head.headers,
                body: body.collect().await?.to_bytes(),
            })
        };
        tokio::time::timeout(TIMEOUT, exchange).await?
    }

    /// Sends the request, and closes the connection once `moment` has come.
    pub async fn hang_up(self, moment: impl Future<Output = ()>) {
        tokio::select! {
            answered = self.try_send() => panic!("it was answered before the client hung up: {answered:?}"),
            () = moment => {}
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

impl IntoFuture for Call {
    type Output = Response;
    type IntoFuture = BoxFuture<'static, Response>;

    fn into_future(self) -> Self::IntoFuture {
        self.try_send().map(Result::unwrap).boxed()
    }
}

#[derive(Clone)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn is_replay(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }

    /// The status, with what Weir did if it did anything: `200`, `201 replayed`, `422 other_payload`.
    pub fn outcome(&self) -> String {
        if self.is_replay() {
            format!("{} replayed", self.status)
        } else if self.header("content-type") == Some("application/problem+json") {
            let kind = self.json()["type"].as_str().unwrap_or_default().replace("urn:weir:", "");
            format!("{} {kind}", self.status).trim().to_owned()
        } else {
            self.status.to_string()
        }
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} {:.300}", self.status, self.headers, self.text())
    }
}
