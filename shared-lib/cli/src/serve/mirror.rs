//! Sends a stored gRPC answer back to the filter that gave it, with its message and trailers.

use std::{convert::Infallible, sync::Arc};

use axum::{Router, body::Body, extract::State, response::Response, routing::post};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use weir_core::http::{Answer, Headers, grpc};

use super::{Service, problem::Problem};

pub fn routes() -> Router<Arc<Service>> {
    Router::new().route(grpc::MIRROR_PATH, post(mirror))
}

async fn mirror(
    State(service): State<Arc<Service>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, Problem> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let proven = header(grpc::MIRROR_NAMESPACE)
        .zip(header(grpc::MIRROR_PROOF))
        .is_some_and(|(namespace, proof)| service.access.accepts_mirror(namespace, &body, proof));
    if !proven {
        return Err(Problem::new(StatusCode::FORBIDDEN, "only the filter calls this"));
    }
    // A client may be able to reach this route, so it echoes only gRPC, which no browser renders.
    let answer = Answer::decode(&body).ok();
    let answer =
        answer.filter(|answer| answer.headers.media_type().starts_with("application/grpc"));
    let answer = answer.ok_or(Problem::bad_request("expected a gRPC answer"))?;

    let frames =
        [Frame::data(Bytes::from(answer.body)), Frame::trailers(header_map(&answer.trailers))];
    let frames = futures_util::stream::iter(frames.map(Ok::<_, Infallible>));
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    *response.headers_mut() = header_map(&answer.headers);
    Ok(response)
}

fn header_map(headers: &Headers) -> HeaderMap {
    let pair = |(name, value): (&str, &[u8])| {
        Some((name.parse().ok()?, http::HeaderValue::from_bytes(value).ok()?))
    };
    headers.iter().filter_map(pair).collect()
}
