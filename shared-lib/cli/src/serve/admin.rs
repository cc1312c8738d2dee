//! Admin calls: the device registry, and the ids of bloom sets.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json, Router,
    extract::State,
    routing::{get, post},
};
use http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use weir::{
    Name,
    registry::{Change, Entry, Registry},
};
use weir_core::tags::registry::Find;

use super::{
    Service,
    access::Admin,
    problem::{Body, Path, Problem},
};

impl Service {
    pub(super) fn registry(&self, namespace: Name) -> Registry {
        Registry::new(self.redis.clone(), namespace).with_store(self.durable.clone())
    }
}

pub fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route(
            "/v1/namespaces/{namespace}/devices/{device}",
            get(show).patch(change).delete(delete),
        )
        .route("/v1/namespaces/{namespace}/blooms/{bloom}/ids", post(add_ids))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ChangeBody {
    /// A null removes the tag.
    tags: BTreeMap<String, Option<String>>,
    bind: Vec<String>,
    unbind: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IdsBody {
    /// Strings or numbers.
    ids: Vec<Box<RawValue>>,
}

async fn show(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path((namespace, device)): Path<(Name, String)>,
) -> Result<Json<Entry>, Problem> {
    let found = service.registry(namespace).find(&[Find::Device(device)]).await?;
    found
        .into_iter()
        .flatten()
        .next()
        .map(Json)
        .ok_or(Problem::new(StatusCode::NOT_FOUND, "no such device"))
}

async fn change(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path((namespace, device)): Path<(Name, String)>,
    Body(body): Body<ChangeBody>,
) -> Result<StatusCode, Problem> {
    let mut change = Change::to(&device)?;
    for (group, value) in &body.tags {
        match value {
            Some(value) => change.set(group, value)?,
            None => change.unset(group)?,
        }
    }
    body.bind.iter().try_for_each(|client| change.bind(client))?;
    body.unbind.iter().try_for_each(|client| change.unbind(client))?;
    service.registry(namespace).apply([change]).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path((namespace, device)): Path<(Name, String)>,
) -> Result<StatusCode, Problem> {
    service.registry(namespace).apply([Change::to(&device)?.delete()]).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn add_ids(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path((namespace, bloom)): Path<(Name, Name)>,
    Body(body): Body<IdsBody>,
) -> Result<StatusCode, Problem> {
    let text =
        |id: &RawValue| serde_json::from_str(id.get()).unwrap_or_else(|_| id.get().to_owned());
    let ids: Vec<String> = body.ids.iter().map(|id| text(id)).collect();
    service.lookups.definition(&namespace, &bloom)?.add(&ids).await?;
    Ok(StatusCode::NO_CONTENT)
}
