//! Deduplication for message consumers in any language, as JSON.

use std::sync::Arc;

use axum::{Extension, Json, Router, extract::State, routing::post};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use weir::{
    Name,
    idempotency::{Messages, Store, Turn},
};
use weir_core::config::{OnUnknown, Span};

use super::{
    Service,
    access::Client,
    exchange::Rooms,
    problem::{Body, Path, Problem},
};

pub fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v1/namespaces/{namespace}/messages/claim", post(claim))
        .route("/v1/namespaces/{namespace}/messages/complete", post(complete))
        .route("/v1/namespaces/{namespace}/messages/release", post(release))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClaimBody {
    consumer: String,
    id: String,
    payload: Option<Box<RawValue>>,
    ttl: Option<Span>,
    deadline: Option<Span>,
    #[serde(default)]
    store: Store,
    #[serde(default)]
    on_unknown: OnUnknown,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SettleBody {
    ticket: String,
    result: Option<Box<RawValue>>,
}

/// Not a `Value`, which would round the large numbers in a result.
#[derive(serde::Serialize)]
struct Claimed {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<Box<RawValue>>,
}

fn bytes(json: &Option<Box<RawValue>>) -> &[u8] {
    json.as_ref().map_or("null", |json| json.get()).as_bytes()
}

async fn claim(
    State(service): State<Arc<Service>>,
    client: Client,
    Path(namespace): Path<String>,
    Extension(rooms): Extension<Rooms>,
    Body(body): Body<ClaimBody>,
) -> Result<Json<Claimed>, Problem> {
    let namespace = client.authorize(&namespace)?;
    let idempotency = service.idempotency.within(rooms.reply);
    let mut messages = Messages::new(idempotency, namespace, body.consumer).with_store(body.store);
    if let Some(ttl) = body.ttl {
        messages = messages.with_ttl(ttl.duration());
    }
    if let Some(deadline) = body.deadline {
        messages = messages.with_deadline(deadline.duration());
    }
    if body.on_unknown == OnUnknown::Forward {
        messages = messages.recovering();
    }
    let mut result = None;
    let fields = match messages.claim(&body.id, bytes(&body.payload)).await? {
        Turn::First(ticket) => {
            json!({ "turn": "first", "ticket": ticket.to_string(), "recovery": ticket.is_recovery() })
        }
        Turn::Duplicate(stored) => {
            result = stored.and_then(|stored| serde_json::from_slice(&stored).ok());
            json!({ "turn": "duplicate" })
        }
        Turn::Running => json!({ "turn": "running" }),
        Turn::Unknown => json!({ "turn": "unknown" }),
        Turn::OtherPayload => json!({ "turn": "other_payload" }),
    };
    Ok(Json(Claimed { fields, result }))
}

async fn complete(
    State(service): State<Arc<Service>>,
    client: Client,
    Path(namespace): Path<String>,
    Body(body): Body<SettleBody>,
) -> Result<StatusCode, Problem> {
    for_tickets(&service, client.authorize(&namespace)?)
        .complete(body.ticket.parse()?, bytes(&body.result))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn release(
    State(service): State<Arc<Service>>,
    client: Client,
    Path(namespace): Path<String>,
    Body(body): Body<SettleBody>,
) -> Result<StatusCode, Problem> {
    for_tickets(&service, client.authorize(&namespace)?).release(body.ticket.parse()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A ticket holds its whole claim, so settling it needs no consumer's name.
fn for_tickets(service: &Service, namespace: Name) -> Messages {
    Messages::new(service.idempotency.clone(), namespace, "")
}
