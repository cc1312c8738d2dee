//! An application that reads each request and gives a fixed answer.

use std::future::ready;

use anyhow::Result;
use axum::{
    body::Body, extract::Request, handler::HandlerWithoutStateExt, response::Response,
    serve::ListenerExt,
};
use http::{HeaderMap, HeaderValue, Version, header::CONTENT_TYPE};
use http_body_util::BodyExt;

const DOCUMENT: &str = r#"{"id":1,"title":"Brass hinge","price":1250,"stock":40}"#;
const GRPC_MESSAGE: &[u8] = b"\0\0\0\0\x02\x08\x01";

pub async fn serve(address: &str) -> Result<()> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(address.parse()?)?;
    // Envoy opens a thousand connections at once.
    let listener = socket.listen(4096)?.tap_io(|socket| drop(socket.set_nodelay(true)));
    Ok(axum::serve(listener, answer.into_make_service()).await?)
}

async fn answer(request: Request) -> Response {
    let is_grpc = request.version() == Version::HTTP_2;
    let mut body = request.into_body();
    while let Some(Ok(_)) = body.frame().await {}
    let (content_type, body) = if is_grpc {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", 0.into());
        let body = Body::from(GRPC_MESSAGE).with_trailers(ready(Some(Ok(trailers))));
        ("application/grpc", Body::new(body))
    } else {
        ("application/json", Body::from(DOCUMENT))
    };
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
