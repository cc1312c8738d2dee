//! Asks the replicas that Envoy calls whether they reach the stores that a filter needs.

use std::{io, net::SocketAddr, time::Duration};

use serde::Deserialize;
use weir_core::{config::Policy, idempotency::Store};

use super::http::get;
use crate::checks::{Level, Proxy, Report};

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct Readiness {
    redis: bool,
    postgres: Option<bool>,
}

/// `is_local` says whether Envoy's loopback may be this machine's.
pub async fn check(proxy: &Proxy, config: &Policy, is_local: bool, report: &mut Report) {
    let Some(cluster) = config.service.as_ref().map(|service| &service.cluster) else { return };
    // Only a proxy can call into a mesh, or has the cluster's certificates.
    let is_plain =
        |json: &serde_json::Value| json.get("transport_socket").is_none() && json["type"] != "EDS";
    if !proxy.cluster(cluster).is_some_and(|it| is_plain(it.json())) {
        return;
    }
    for host in proxy.hosts(cluster).filter(|host| is_local || !host.ip().is_loopback()) {
        if let Some(fault) = fault(host, config).await {
            report.add(Level::Problem, "service", format!("the service at {host} {fault}"));
        }
    }
}

/// `None` also if the replica cannot be reached from here.
async fn fault(host: SocketAddr, config: &Policy) -> Option<&'static str> {
    let needs_ledger = config.idempotency.iter().any(|rule| rule.store == Store::Postgres);
    match get(&format!("http://{host}/readyz"), TIMEOUT).await {
        Ok(Readiness { redis: false, .. }) => {
            Some("does not reach Redis; check its --redis, and its log")
        }
        Ok(Readiness { postgres: Some(false), .. }) => {
            Some("does not reach Postgres; check its --postgres, and its log")
        }
        Ok(Readiness { postgres: None, .. }) if needs_ledger => {
            Some("has no Postgres, so keyed requests get 503; give it --postgres")
        }
        Ok(_) => None,
        Err(error) => {
            let cause = error.root_cause().downcast_ref::<io::Error>()?;
            (cause.kind() == io::ErrorKind::ConnectionRefused)
                .then_some("refuses connections; start `weir serve` there")
        }
    }
}
