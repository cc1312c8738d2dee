//! A real gRPC server and client: `shop.Orders`, with a unary `Create` and a two-way `Chat`.

use std::{
    net::SocketAddr,
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, future::Ready};
use hyper::body::Incoming;
use tonic::{Code, Request, Response, Status, Streaming, codegen::Service, transport::Channel};
use tonic_prost::ProstCodec;

pub const CREATE: &str = "/shop.Orders/Create";
pub const CHAT: &str = "/shop.Orders/Chat";

#[derive(Clone, PartialEq, prost::Message)]
pub struct Order {
    #[prost(int64, tag = "1")]
    pub id: i64,
    #[prost(string, tag = "2")]
    pub text: String,
    /// In a request, the status to fail with.
    #[prost(int32, tag = "3")]
    pub code: i32,
    /// In a reply, which of the application's requests made it.
    #[prost(uint64, tag = "4")]
    pub run: u64,
}

pub fn order(id: i64, text: &str) -> Order {
    Order { id, text: text.to_owned(), ..Order::default() }
}

pub(crate) async fn serve(
    request: http::Request<Incoming>,
    run: usize,
) -> http::Response<tonic::body::Body> {
    let mut server = tonic::server::Grpc::new(ProstCodec::<Order, Order>::default());
    let create = |request: Request<Order>| match request.into_inner() {
        order @ Order { code: 0, .. } => {
            let mut response = Response::new(Order { run: run as u64, ..order });
            response.metadata_mut().insert("x-shard", "7".parse().unwrap());
            Ok(response)
        }
        Order { code, .. } => Err(Status::new(Code::from(code), format!("failed in run {run}"))),
    };
    let chat = |request: Request<Streaming<Order>>| Ok(Response::new(request.into_inner()));
    match request.uri().path() {
        CREATE => server.unary(Method(create), request).await,
        CHAT => server.streaming(Method(chat), request).await,
        _ => Status::unimplemented("no such method").into_http(),
    }
}

struct Method<F>(F);

impl<I, O, F: Fn(I) -> Result<O, Status>> Service<I> for Method<F> {
    type Response = O;
    type Error = Status;
    type Future = Ready<Result<O, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: I) -> Self::Future {
        futures_util::future::ready(self.0(request))
    }
}

#[derive(Clone)]
pub struct Client(tonic::client::Grpc<Channel>);

pub type Metadata<'a> = &'a [(&'static str, &'a str)];

impl Client {
    pub async fn connect(address: SocketAddr) -> Self {
        let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect().await;
        Self(tonic::client::Grpc::new(channel.unwrap()))
    }

    pub async fn create(
        &self,
        order: Order,
        metadata: Metadata<'_>,
    ) -> Result<Response<Order>, Status> {
        let (mut grpc, request) = (self.ready().await, with_metadata(order, metadata));
        grpc.unary(request, CREATE.parse().unwrap(), ProstCodec::default()).await
    }

    pub async fn chat(
        &self,
        orders: impl Stream<Item = Order> + Send + 'static,
        metadata: Metadata<'_>,
    ) -> Result<Streaming<Order>, Status> {
        let (mut grpc, request) = (self.ready().await, with_metadata(orders.boxed(), metadata));
        Ok(grpc
            .streaming(request, CHAT.parse().unwrap(), ProstCodec::default())
            .await?
            .into_inner())
    }

    async fn ready(&self) -> tonic::client::Grpc<Channel> {
        let mut grpc = self.0.clone();
        grpc.ready().await.unwrap();
        grpc
    }
}

fn with_metadata<T>(message: T, metadata: Metadata) -> Request<T> {
    let mut request = Request::new(message);
    for (name, value) in metadata {
        request.metadata_mut().insert(*name, value.parse().unwrap());
    }
    request
}
