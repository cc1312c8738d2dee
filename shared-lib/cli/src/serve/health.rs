//! `/healthz`, `/readyz` and `/metrics`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{RawQuery, State},
    routing::get,
};
use http::StatusCode;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use weir_native::{Postgres, Redis};

use super::Service;

const PING_TIMEOUT: Duration = Duration::from_millis(800);
const CHECK_AGAIN_AFTER: Duration = Duration::from_millis(150);
const SIZES: [f64; 6] = [1.0, 4.0, 16.0, 64.0, 256.0, 1024.0];
const SECONDS: [f64; 11] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0];

pub struct Health {
    redis: Redis,
    postgres: Option<Postgres>,
    metrics: PrometheusHandle,
    draining: AtomicBool,
    was_ready: AtomicBool,
    /// Held while `was_ready` is being found out, and for a moment afterwards.
    checking: Arc<Mutex<()>>,
}

impl Health {
    pub fn new(redis: Redis, postgres: Option<Postgres>) -> anyhow::Result<Self> {
        let metrics = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("_size".to_owned()), &SIZES)?
            .set_buckets_for_metric(Matcher::Suffix("_seconds".to_owned()), &SECONDS)?
            .install_recorder()?;
        // Histograms keep every sample until this runs, whether or not anyone scrapes.
        let upkeep = metrics.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                upkeep.run_upkeep();
            }
        });
        Ok(Self {
            redis,
            postgres,
            metrics,
            draining: false.into(),
            was_ready: true.into(),
            checking: Arc::default(),
        })
    }

    pub fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }
}

pub fn routes() -> Router<Arc<Service>> {
    Router::new().route("/healthz", get(alive)).route("/readyz", get(ready)).route(
        "/metrics",
        get(async |State(service): State<Arc<Service>>| {
            service.health.metrics.render() + &service.top_metrics().await
        }),
    )
}

/// `/healthz?stores` also fails while the latest check of readiness did. It never waits for a store,
/// so that a proxy can ask several times a second and tell a frozen replica by its silence.
async fn alive(
    State(service): State<Arc<Service>>,
    RawQuery(query): RawQuery,
) -> (StatusCode, &'static str) {
    if query.as_deref() == Some("stores") {
        if let Ok(turn) = service.health.checking.clone().try_lock_owned() {
            let service = service.clone();
            tokio::spawn(async move {
                let (status, _) = ready(State(service.clone())).await;
                service.health.was_ready.store(status.is_success(), Ordering::Relaxed);
                tokio::time::sleep(CHECK_AGAIN_AFTER).await;
                drop(turn);
            });
        }
        if !service.health.was_ready.load(Ordering::Relaxed) {
            return (StatusCode::SERVICE_UNAVAILABLE, "not ready\n");
        }
    }
    (StatusCode::OK, "ok\n")
}

/// Ready while any store answers: with one of them down, the other's guards still need the service.
async fn ready(State(service): State<Arc<Service>>) -> (StatusCode, Json<Value>) {
    async fn answers(ping: impl Future<Output = weir_native::Result<()>>) -> bool {
        tokio::time::timeout(PING_TIMEOUT, ping).await == Ok(Ok(()))
    }

    let health = &service.health;
    let postgres = async { Some(answers(health.postgres.as_ref()?.ping()).await) };
    let (redis, postgres) = tokio::join!(answers(health.redis.ping()), postgres);
    let draining = health.draining.load(Ordering::Relaxed);
    let is_ready = !draining && (redis || postgres == Some(true));
    let status = if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({ "redis": redis, "postgres": postgres, "draining": draining })))
}
