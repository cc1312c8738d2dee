//! Reads a running Envoy through its admin endpoint, and checks it.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use weir_core::config::Policy;

use super::{http, service, version};
use crate::{
    checks::{self, Level, Proxy, Report},
    envoy::admin::{ServerInfo, Stats},
};

const TIMEOUT: Duration = Duration::from_secs(20);
/// A filter greets the service as it starts, and waits this long for the answer.
const GREETING_TAKES: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Returns the filter JSON of each filter that it found.
pub async fn check(address: &str, report: &mut Report) -> Result<Vec<Policy>> {
    version::check(&get::<ServerInfo>(address, "/server_info").await?.version, report);
    let proxy = Proxy::running(
        get(address, "/config_dump").await?,
        get(address, "/clusters?format=json").await?,
    );
    let configs = checks::check_all(&proxy, report);
    if configs.iter().any(|config| config.service.is_some())
        && check_callouts(address, report).await?
    {
        let is_local = ["127.", "localhost", "[::1]"]
            .iter()
            .any(|it| address.trim_start_matches("http://").starts_with(it));
        for config in &configs {
            service::check(&proxy, config, is_local, report).await;
        }
        report.drop_repeats();
    }
    Ok(configs)
}

/// Says whether the service has ever answered.
async fn check_callouts(address: &str, report: &mut Report) -> Result<bool> {
    let give_up = tokio::time::Instant::now() + GREETING_TAKES;
    let (answered, failed) = loop {
        let stats: Stats = get(address, "/stats?format=json&filter=weir_callout__").await?;
        let sum = |end: &str| -> u64 {
            stats
                .stats
                .iter()
                .filter(|it| it.name.ends_with(end))
                .filter_map(|it| it.value.as_u64())
                .sum()
        };
        // Greetings fail until the service is up, which is no fault.
        let (answered, failed) = (sum("__answered"), sum("__failed") - sum("__probes__failed"));
        if answered > 0 || tokio::time::Instant::now() > give_up {
            break (answered, failed);
        }
        tokio::time::sleep(LOOK_EVERY).await;
    };
    let counted = format!("the service answered {answered} of {} batches", answered + failed);
    match (answered, failed) {
        (0, _) => report.add(
            Level::Problem,
            "callouts",
            "the service has never answered the filter; start `weir serve`, or correct its cluster's \
             address and port, or Envoy's token. Envoy's log says which",
        ),
        (_, 0) => report.add(Level::Ok, "callouts", counted),
        _ => report.add(Level::Warning, "callouts", counted + "; Envoy's log has the reason"),
    }
    Ok(answered > 0)
}

async fn get<T: DeserializeOwned>(address: &str, path: &str) -> Result<T> {
    let url =
        format!("http://{}{path}", address.trim_start_matches("http://").trim_end_matches('/'));
    http::get(&url, TIMEOUT)
        .await
        .with_context(|| format!("cannot read Envoy's admin endpoint at {url}; --envoy takes the address under `admin` in its config"))
}
