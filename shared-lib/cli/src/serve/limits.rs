//! Admin calls for overrides and the busiest keys, and those keys as metrics.

use std::{collections::BTreeMap, fmt::Write, sync::Arc, time::Duration};

use axum::{Json, extract::State};
use futures_util::future::join_all;
use http::Method;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_core::tags::describe;
use weir_native::{
    Name,
    limits::{Operator, Target},
};

use super::{
    Service,
    access::Admin,
    api::Api,
    problem::{Body, Path, Problem, Query},
};
use crate::overrides::{self, BusyKey, ListedOverride, Standing, Terms};

/// A scrape does not wait for a Redis that hangs.
const SCRAPE_TIMEOUT: Duration = Duration::from_millis(500);

type Reply<T> = Result<Json<T>, Problem>;

impl Service {
    fn operator(&self, namespace: Name) -> Operator {
        Operator::new(self.redis.clone(), namespace).with_store(self.durable.clone())
    }

    /// In Prometheus's format. They are written for each scrape, so a key that has gone leaves no series.
    pub(super) async fn top_metrics(&self) -> String {
        let namespaces = if self.top_metrics > 0 { self.limiter.namespaces() } else { Vec::new() };
        let busiest = async |namespace: Name| {
            let keys =
                tokio::time::timeout(SCRAPE_TIMEOUT, self.operator(namespace.clone()).busiest())
                    .await;
            (namespace, keys.ok().and_then(Result::ok).unwrap_or_default())
        };
        let all = join_all(namespaces.into_iter().map(busiest)).await;
        let mut page = String::new();
        for (place, name) in
            ["weir_top_requests_per_second", "weir_top_refused_per_second"].into_iter().enumerate()
        {
            _ = writeln!(page, "# TYPE {name} gauge");
            for (namespace, keys) in &all {
                // A label escapes quotes, backslashes and line breaks, as Prometheus needs.
                for key in keys.iter().take(self.top_metrics) {
                    let labels = format!(
                        r#"namespace="{namespace}",limit="{}",key="{}""#,
                        key.limit,
                        describe(&key.subject)
                    );
                    _ = writeln!(
                        page,
                        "{name}{{{labels}}} {}",
                        [key.requests_per_second, key.refused_per_second][place]
                    );
                }
            }
        }
        page
    }
}

pub fn routes(api: Api) -> Api {
    api.route(Method::GET, "/overrides", ("listOverrides", "List the overrides"), list)
        .route(Method::GET, "/top", ("top", "List the busiest keys"), top)
        .route(
            Method::GET,
            "/limits/{limit}",
            ("showLimit", "Show what a limit allows these tags"),
            show,
        )
        .route(
            Method::PUT,
            "/limits/{limit}/override",
            ("setOverride", "Override a limit for these tags"),
            set,
        )
        .route(
            Method::DELETE,
            "/limits/{limit}/override",
            ("unsetOverride", "Remove an override"),
            unset,
        )
        .route(
            Method::POST,
            "/limits/{limit}/reset",
            ("resetLimit", "Give a key its whole quota back"),
            reset,
        )
}

/// The keys that a call is about. Its query has their tags, and `@issuer`.
async fn find(
    service: &Service,
    (namespace, limit): (Name, String),
    mut tags: BTreeMap<String, String>,
) -> Result<(Operator, Target), Problem> {
    let (operator, issuer) = (service.operator(namespace), tags.remove("@issuer"));
    let target = operator.target(&limit, tags, issuer.as_deref()).await?;
    Ok((operator, target))
}

type Place = Path<(Name, String)>;
type Tags = Query<BTreeMap<String, String>>;

async fn show(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path(place): Place,
    Query(tags): Tags,
) -> Reply<Standing> {
    let (operator, target) = find(&service, place, tags).await?;
    Ok(Json(overrides::standing(&operator, &target).await?))
}

async fn set(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path(place): Place,
    Query(tags): Tags,
    Body(terms): Body<Terms>,
) -> Reply<Standing> {
    let (operator, target) = find(&service, place, tags).await?;
    terms.set(&operator, &target).await?;
    Ok(Json(overrides::standing(&operator, &target).await?))
}

async fn unset(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path(place): Place,
    Query(tags): Tags,
) -> Reply<Standing> {
    let (operator, target) = find(&service, place, tags).await?;
    operator.unset(&target).await?;
    Ok(Json(overrides::standing(&operator, &target).await?))
}

/// A body of JSON needs a CORS preflight, so a web page cannot call a service on loopback.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nothing {}

async fn reset(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path(place): Place,
    Query(tags): Tags,
    Body(Nothing {}): Body<Nothing>,
) -> Reply<Standing> {
    let (operator, target) = find(&service, place, tags).await?;
    operator.reset(&target).await?;
    Ok(Json(overrides::standing(&operator, &target).await?))
}

async fn list(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path(namespace): Path<Name>,
) -> Reply<Vec<ListedOverride>> {
    Ok(Json(overrides::list(&service.operator(namespace)).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TopQuery {
    count: Option<usize>,
    #[serde(default)]
    refused: bool,
}

async fn top(
    State(service): State<Arc<Service>>,
    _: Admin,
    Path(namespace): Path<Name>,
    Query(TopQuery { count, refused }): Query<TopQuery>,
) -> Reply<Vec<BusyKey>> {
    Ok(Json(overrides::top(&service.operator(namespace), count.unwrap_or(20), refused).await?))
}
