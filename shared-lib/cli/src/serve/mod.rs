//! `weir serve`: the stateless service between the filter and the stores.

mod access;
mod activity;
mod admin;
mod api;
mod batches;
mod connections;
mod exchange;
mod health;
mod keys;
mod limits;
mod messages;
mod mirror;
mod problem;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::{Router, extract::DefaultBodyLimit};
use http::StatusCode;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tracing_subscriber::EnvFilter;
use weir_core::{config::Span, wire};
use weir_native::{
    DurableStore, Name, Redis, Syncer,
    idempotency::Idempotency,
    limits::{Limiter, Prober},
    lookups::Lookups,
    registry::EventWorker,
};

use crate::stores::{LedgerArgs, RedisArgs, SourceArgs};
use access::Access;
use api::Api;
use health::Health;
use problem::Problem;

const LAST_SAVE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// Any address but loopback needs a token.
    #[arg(long, env = "WEIR_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7070")]
    listen: SocketAddr,
    #[command(flatten)]
    redis: RedisArgs,
    #[command(flatten)]
    ledger: LedgerArgs,
    #[command(flatten)]
    sources: SourceArgs,
    #[command(flatten)]
    access: access::Args,
    /// Consume this namespace's device events. May be repeated.
    #[arg(long, env = "WEIR_EVENTS", value_name = "NAMESPACE", value_delimiter = ',')]
    events: Vec<Name>,
    /// How long a bloom's feed is kept. A replica that is away for longer loads the bloom again.
    #[arg(long, env = "WEIR_FEED_RETENTION", value_name = "TIME", default_value = "15m")]
    feed_retention: Span,
    /// After SIGTERM, fail /readyz but keep serving for this long, so that proxies can move away.
    #[arg(long, env = "WEIR_DRAIN", value_name = "TIME", default_value = "0s")]
    drain: humantime::Duration,
    /// Export this many of each namespace's busiest keys as metrics, with their tags. At most 100.
    #[arg(long, env = "WEIR_TOP_METRICS", value_name = "COUNT", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=100))]
    top_metrics: u8,
    /// Such as `warn` or `debug`.
    #[arg(long, env = "WEIR_LOG", value_name = "LEVEL", default_value = "info")]
    log: tracing::Level,
}

/// What the handlers share.
pub struct Service {
    access: Access,
    health: Health,
    limiter: Limiter,
    prober: Prober,
    /// The registry's connection.
    redis: Redis,
    durable: Option<DurableStore>,
    idempotency: Idempotency,
    lookups: Lookups,
    top_metrics: usize,
}

pub async fn run(args: Args) -> Result<()> {
    // Only Weir's own events: at `debug`, the Postgres client would log keys and answers.
    let own_events = EnvFilter::new(format!("off,weir={}", args.log));
    tracing_subscriber::fmt().with_env_filter(own_events).with_writer(std::io::stderr).init();
    let access = Access::new(&args.access)?;
    ensure!(
        args.listen.ip().is_loopback() || !access.is_open(),
        "refusing to listen on {} with no token; give --token NAMESPACE=TOKEN",
        args.listen
    );

    let (redis, postgres) = (args.redis.open()?, args.ledger.postgres.open()?);
    let sources = args.sources.open(&args.ledger.postgres)?.into_iter().map(|(_, source)| source);
    let (registry, durable) = (redis.separate(), postgres.clone().map(DurableStore::new));
    let service = Arc::new(Service {
        access,
        health: Health::new(redis.clone(), postgres)?,
        limiter: Limiter::with_store(redis.clone(), durable.clone()),
        durable,
        prober: Prober::new(registry.clone()),
        idempotency: args.ledger.open(redis.separate())?,
        lookups: Lookups::new(redis.separate(), sources.collect(), args.feed_retention.duration()),
        redis: registry,
        top_metrics: args.top_metrics.into(),
    });
    // This also makes the ledger's tables, as soon as Postgres answers.
    service.idempotency.start_pruning();
    let _syncer = service.durable.clone().map(|store| Syncer::start(redis.separate(), store));
    let worker = |namespace| EventWorker::start(service.registry(namespace));
    let _workers: Vec<_> = args.events.into_iter().map(worker).collect();

    let api = [messages::routes, keys::routes, admin::routes, limits::routes];
    let routes = Router::new()
        .merge(batches::routes())
        .merge(mirror::routes())
        .merge(api.into_iter().fold(Api::new(), |api, add_routes| add_routes(api)).finish())
        .merge(health::routes())
        .fallback(async || {
            Problem::new(StatusCode::NOT_FOUND, "there is no such call; /openapi.json lists them")
        })
        .layer(DefaultBodyLimit::max(wire::MAX_BATCH_BYTES))
        .with_state(service.clone());
    let listener = TcpListener::bind(args.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", args.listen))?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tracing::info!(address = %listener.local_addr()?, "listening");

    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {
                tracing::info!("draining");
                service.health.drain();
                tokio::time::sleep(args.drain.into()).await;
            }
            _ = interrupt.recv() => {}
        }
    };
    connections::serve(listener, routes, stop).await;
    if let Ok(Err(error)) = tokio::time::timeout(LAST_SAVE, service.limiter.save_usage()).await {
        tracing::warn!(%error, "cannot save the usage of quotas");
    }
    Ok(())
}
