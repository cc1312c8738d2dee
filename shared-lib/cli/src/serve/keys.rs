//! Admin calls for idempotency keys.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State, response::NoContent};
use http::Method;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use weir_native::Name;

use super::{
    Service,
    access::Admin,
    api::Api,
    problem::{Body, Path, Problem, Query},
};
use crate::keys::{KeyDetails, KeyState, KeySummary, Keys, Known};

const MAX_LISTED: u32 = 10_000;

pub fn routes(api: Api) -> Api {
    api.route(Method::GET, "/keys", ("listKeys", "List the newest keys in Postgres"), list)
        .route(Method::GET, "/keys/{key}", ("showKey", "Show a key"), show)
        .route(Method::DELETE, "/keys/{key}", ("forgetKey", "Drop a finished key"), forget)
        .route(
            Method::POST,
            "/keys/{key}/resolve",
            ("resolveKey", "Decide an unknown outcome"),
            resolve,
        )
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    state: Option<KeyState>,
    /// At most 10,000. Default: 50.
    count: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct KnownBy {
    /// The issuer of the tags that come from a JWT.
    #[serde(rename = "@issuer")]
    issuer: Option<String>,
    /// The key is the id of one of this consumer's messages.
    #[serde(rename = "@consumer")]
    consumer: Option<String>,
    /// With the rule's `caller` tags, the key is the client's Idempotency-Key.
    #[serde(flatten)]
    caller: BTreeMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ResolveBody {
    /// If not, the next retry runs.
    ran: bool,
    /// The status of the answer to replay, from 200 to 599.
    status: Option<u16>,
    /// That answer's JSON.
    #[schemars(with = "Option<Value>")]
    body: Option<Box<RawValue>>,
}

type Place = Path<(Name, String)>;

fn open(
    service: &Service,
    Path((namespace, text)): Place,
    Query(by): Query<KnownBy>,
) -> (Keys, Known) {
    let KnownBy { issuer, consumer, caller } = by;
    (
        Keys { stores: service.idempotency.clone(), namespace },
        Known { text, caller, issuer, consumer },
    )
}

async fn list(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path(namespace): Path<Name>,
    Query(ListQuery { state, count }): Query<ListQuery>,
) -> Result<Json<Vec<KeySummary>>, Problem> {
    if count > Some(MAX_LISTED) {
        return Err(Problem::bad_request(format!("expected a count of at most {MAX_LISTED}")));
    }
    let keys = Keys { stores: service.idempotency.clone(), namespace };
    Ok(Json(keys.list(state, count.unwrap_or(50)).await?))
}

async fn show(
    State(service): State<Arc<Service>>,
    _: Admin,
    place: Place,
    by: Query<KnownBy>,
) -> Result<Json<KeyDetails>, Problem> {
    let (keys, known) = open(&service, place, by);
    Ok(Json(keys.show(&known).await?))
}

async fn forget(
    State(service): State<Arc<Service>>,
    _: Admin,
    place: Place,
    by: Query<KnownBy>,
) -> Result<NoContent, Problem> {
    let (keys, known) = open(&service, place, by);
    keys.forget(&known).await?;
    Ok(NoContent)
}

async fn resolve(
    State(service): State<Arc<Service>>,
    _: Admin,
    place: Place,
    by: Query<KnownBy>,
    Body(ResolveBody { ran, status, body }): Body<ResolveBody>,
) -> Result<NoContent, Problem> {
    let (keys, known) = open(&service, place, by);
    let answer = match (status, body) {
        (None, None) => None,
        (Some(status @ 200..600), body) if ran => {
            Some((status, body.map(|it| it.get().to_owned())))
        }
        _ => {
            return Err(Problem::bad_request(
                "expected `status` from 200 to 599, and only for a request that ran",
            ));
        }
    };
    keys.resolve(&known, ran, answer).await?;
    Ok(NoContent)
}
