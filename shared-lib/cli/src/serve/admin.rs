//! Admin calls: the device registry, and the ids of bloom sets.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State, response::NoContent};
use http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weir_core::tags::registry::Find;
use weir_native::{
    Name,
    registry::{Change, Entry, Registry},
};

use super::{
    Service,
    access::Admin,
    api::Api,
    problem::{Body, Path, Problem},
};

impl Service {
    pub(super) fn registry(&self, namespace: Name) -> Registry {
        Registry::new(self.redis.clone(), namespace).with_store(self.durable.clone())
    }
}

pub fn routes(api: Api) -> Api {
    api.route(Method::GET, "/devices/{device}", ("showDevice", "Show a device"), show)
        .route(
            Method::PATCH,
            "/devices/{device}",
            ("changeDevice", "Register or change a device"),
            change,
        )
        .route(Method::DELETE, "/devices/{device}", ("deleteDevice", "Remove a device"), delete)
        .route(Method::POST, "/blooms/{bloom}/ids", ("addIds", "Add ids to a set"), add_ids)
}

#[derive(Serialize, JsonSchema)]
struct Device {
    id: String,
    tags: BTreeMap<String, String>,
    online: bool,
    clients: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct ChangeBody {
    /// A null removes the tag.
    tags: BTreeMap<String, Option<String>>,
    bind: Vec<String>,
    unbind: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct IdsBody {
    /// Strings or numbers.
    #[schemars(with = "Vec<String>", extend("items" = { "type": ["string", "integer"] }))]
    ids: Vec<Box<RawValue>>,
}

async fn show(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path((namespace, device)): Path<(Name, String)>,
) -> Result<Json<Device>, Problem> {
    let found = service.registry(namespace).find(&[Find::Device(device)]).await?.pop().flatten();
    let Entry { device, clients } =
        found.ok_or(Problem::new(StatusCode::NOT_FOUND, "no such device"))?;
    Ok(Json(Device { id: device.id, tags: device.tags, online: device.online, clients }))
}

async fn change(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path((namespace, device)): Path<(Name, String)>,
    Body(body): Body<ChangeBody>,
) -> Result<NoContent, Problem> {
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
    Ok(NoContent)
}

async fn delete(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path((namespace, device)): Path<(Name, String)>,
) -> Result<NoContent, Problem> {
    service.registry(namespace).apply([Change::to(&device)?.delete()]).await?;
    Ok(NoContent)
}

async fn add_ids(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path((namespace, bloom)): Path<(Name, Name)>,
    Body(body): Body<IdsBody>,
) -> Result<NoContent, Problem> {
    let text =
        |id: &RawValue| serde_json::from_str(id.get()).unwrap_or_else(|_| id.get().to_owned());
    let ids: Vec<String> = body.ids.iter().map(|id| text(id)).collect();
    service.lookups.definition(&namespace, &bloom)?.add(&ids).await?;
    Ok(NoContent)
}
