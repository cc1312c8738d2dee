//! Deduplication for message consumers in any language, as JSON.

use std::sync::Arc;

use axum::{Extension, Json, extract::State, response::NoContent};
use futures_util::future::join_all;
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use serde_with::skip_serializing_none;
use weir_core::config::{OnUnknown, Span};
use weir_native::{
    Name,
    consumer::{Consumer, Message, Ticket, Turn, one_ticket_each},
    idempotency::{Idempotency, Store},
};

use super::{
    Service,
    access::Client,
    api::Api,
    exchange::Rooms,
    problem::{Body, Path, Problem, ProblemDocument},
};

const MAX_BATCH: usize = 1000;

pub fn routes(api: Api) -> Api {
    api.route(Method::POST, "/messages/claim", ("claim", "Claim a message"), claim)
        .route(
            Method::POST,
            "/messages/claim-batch",
            ("claimBatch", "Claim up to 1,000 messages"),
            claim_batch,
        )
        .route(Method::POST, "/messages/extend", ("extend", "Move a claim's deadline"), extend)
        .route(
            Method::POST,
            "/messages/complete",
            ("complete", "Record that a message was handled"),
            complete,
        )
        .route(
            Method::POST,
            "/messages/release",
            ("release", "Record that a message was not handled"),
            release,
        )
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ClaimBody {
    /// Consumers with different names each handle a message once.
    consumer: String,
    /// The message's id. Give this or `key`.
    id: Option<String>,
    key: Option<KeySource>,
    /// Any JSON. A repeat with another payload gets `other_payload`.
    #[schemars(with = "Option<Value>")]
    payload: Option<Box<RawValue>>,
    /// Pointers to the payload's fields that may differ between deliveries.
    #[serde(default)]
    ignore: Vec<String>,
    /// 32 random hex digits, new for each delivery. A claim that is sent again under the same attempt
    /// gets the same ticket.
    attempt: Option<String>,
    /// How long the id is remembered. Default: `24h`.
    ttl: Option<Span>,
    /// How long handling may take. Default: `60s`.
    deadline: Option<Span>,
    #[serde(default)]
    store: Store,
    /// Default: `refuse`.
    on_unknown: Option<OnUnknown>,
}

/// What names a message that has no id.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum KeySource {
    /// The values at these pointers in the payload.
    Fields(Vec<String>),
    /// The whole payload.
    Body,
}

#[skip_serializing_none]
#[derive(Default, Serialize, JsonSchema)]
struct Claimed {
    /// What to do with the message. Only a batch has `error`.
    #[schemars(extend("enum" = ["first", "duplicate", "running", "unknown", "other_payload", "error"]))]
    turn: &'static str,
    /// With `first`.
    ticket: Option<String>,
    /// With `first`: whether an earlier attempt may have handled the message.
    recovery: Option<bool>,
    /// With `duplicate`, if it was kept.
    // Not a `Value`, which would round large numbers.
    #[schemars(with = "Option<Value>")]
    result: Option<Box<RawValue>>,
    /// With `running`: the seconds until that attempt's deadline.
    retry_after: Option<u64>,
    /// With `unknown`: the key to resolve.
    key: Option<String>,
    /// With `error`.
    error: Option<ProblemDocument>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct BatchBody {
    claims: Vec<ClaimBody>,
}

#[derive(Serialize, JsonSchema)]
struct BatchClaimed {
    /// In the order of the claims.
    turns: Vec<Claimed>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ExtendBody {
    ticket: String,
    /// From now.
    deadline: Span,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SettleBody {
    ticket: String,
    /// Any JSON, for the duplicates of a completed message.
    #[schemars(with = "Option<Value>")]
    result: Option<Box<RawValue>>,
}

fn bytes(json: &Option<Box<RawValue>>) -> &[u8] {
    json.as_ref().map_or("null", |json| json.get()).as_bytes()
}

impl ClaimBody {
    async fn claim(&self, stores: &Idempotency, namespace: &Name) -> Result<Turn, Problem> {
        let mut consumer = stores
            .consumer(namespace, &self.consumer)
            .with_store(self.store)
            .ignoring(&self.ignore)?;
        consumer = self.ttl.map(Span::duration).into_iter().fold(consumer, Consumer::with_ttl);
        consumer =
            self.deadline.map(Span::duration).into_iter().fold(consumer, Consumer::with_deadline);
        if self.on_unknown == Some(OnUnknown::Forward) {
            consumer = consumer.recovering();
        }
        let payload = bytes(&self.payload);
        let mut message = match (&self.id, &self.key) {
            (Some(id), None) => Message::new(id, payload),
            (None, Some(KeySource::Body)) if self.payload.is_some() => Message::without_id(payload),
            (None, Some(KeySource::Fields(fields))) if !fields.is_empty() => {
                consumer = consumer.with_key_fields(fields)?;
                Message::without_id(payload)
            }
            _ => {
                return Err(Problem::bad_request(
                    "expected either `id`, or a `key` that is in `payload`",
                ));
            }
        };
        if let Some(attempt) = &self.attempt {
            message = message.with_attempt(attempt.parse()?);
        }
        Ok(consumer.claim(message).await?)
    }
}

impl From<Turn> for Claimed {
    fn from(turn: Turn) -> Self {
        let only = Self { turn: turn.name(), ..Self::default() };
        match turn {
            Turn::First(ticket) => Self {
                ticket: Some(ticket.to_string()),
                recovery: Some(ticket.is_recovery()),
                ..only
            },
            Turn::Duplicate(stored) => {
                Self { result: stored.and_then(|it| serde_json::from_slice(&it).ok()), ..only }
            }
            Turn::Running { retry_after } => {
                Self { retry_after: Some(retry_after.as_secs() + 1), ..only }
            }
            Turn::Unknown { key } => Self { key: Some(key), ..only },
            Turn::OtherPayload => only,
        }
    }
}

async fn claim(
    State(service): State<Arc<Service>>,
    client: Client,
    Path(namespace): Path<String>,
    Extension(rooms): Extension<Rooms>,
    Body(body): Body<ClaimBody>,
) -> Result<Json<Claimed>, Problem> {
    body.claim(&service.idempotency.within(rooms.reply), &client.authorize(&namespace)?)
        .await
        .map(|turn| Json(turn.into()))
}

async fn claim_batch(
    State(service): State<Arc<Service>>,
    client: Client,
    Path(namespace): Path<String>,
    Extension(rooms): Extension<Rooms>,
    Body(BatchBody { claims }): Body<BatchBody>,
) -> Result<Json<BatchClaimed>, Problem> {
    let (namespace, stores) =
        (client.authorize(&namespace)?, service.idempotency.within(rooms.reply));
    if claims.len() > MAX_BATCH {
        return Err(Problem::bad_request(format!("expected at most {MAX_BATCH} claims")));
    }
    let turns = join_all(claims.iter().map(|body| body.claim(&stores, &namespace))).await;
    let failed = |problem: Problem| Claimed {
        turn: "error",
        error: Some(problem.into()),
        ..Claimed::default()
    };
    Ok(Json(BatchClaimed {
        turns: one_ticket_each(turns)
            .into_iter()
            .map(|turn| turn.map_or_else(failed, Claimed::from))
            .collect(),
    }))
}

/// A ticket holds its whole claim, so it needs no consumer's name.
fn with_ticket(
    service: &Service,
    client: &Client,
    namespace: &str,
    ticket: &str,
) -> Result<(Consumer, Ticket), Problem> {
    Ok((service.idempotency.consumer(&client.authorize(namespace)?, ""), ticket.parse()?))
}

async fn extend(
    State(service): State<Arc<Service>>,
    client: Client,
    Path(namespace): Path<String>,
    Body(body): Body<ExtendBody>,
) -> Result<NoContent, Problem> {
    let (consumer, ticket) = with_ticket(&service, &client, &namespace, &body.ticket)?;
    consumer.extend(&ticket, body.deadline.duration()).await?;
    Ok(NoContent)
}

async fn complete(
    State(service): State<Arc<Service>>,
    client: Client,
    Path(namespace): Path<String>,
    Body(body): Body<SettleBody>,
) -> Result<NoContent, Problem> {
    let (consumer, ticket) = with_ticket(&service, &client, &namespace, &body.ticket)?;
    consumer.complete(&ticket, bytes(&body.result)).await?;
    Ok(NoContent)
}

async fn release(
    State(service): State<Arc<Service>>,
    client: Client,
    Path(namespace): Path<String>,
    Body(body): Body<SettleBody>,
) -> Result<NoContent, Problem> {
    let (consumer, ticket) = with_ticket(&service, &client, &namespace, &body.ticket)?;
    consumer.release(&ticket).await?;
    Ok(NoContent)
}
