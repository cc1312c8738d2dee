//! What Envoy's admin endpoint says about itself.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Proxy {
    /// Such as `COMMIT/1.40.2/Clean/RELEASE/BoringSSL`.
    pub version: String,
    config: Value,
    clusters: Value,
    callouts: Value,
}

async fn get(address: &str, path: &str) -> Result<Value> {
    let url =
        format!("http://{}{path}", address.trim_start_matches("http://").trim_end_matches('/'));
    let read = async {
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        let response = client.get(url.parse()?).await?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Ok(serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?)
    };
    let read = tokio::time::timeout(TIMEOUT, read).await.unwrap_or_else(|late| Err(late.into()));
    read.with_context(|| format!("cannot read Envoy's admin endpoint at {url}"))
}

/// The items of an array, or none if it is absent.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Every value that stands under this name, at any depth.
pub fn all_named<'v>(value: &'v Value, name: &str) -> Vec<&'v Value> {
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    let deeper = members.chain(items(value)).flat_map(|child| all_named(child, name));
    value.get(name).into_iter().chain(deeper).collect()
}

/// Whether this is the `typed_config` of an extension with this message name.
pub fn is(typed: &Value, message: &str) -> bool {
    typed["@type"].as_str().and_then(|url| url.rsplit('.').next()) == Some(message)
}

pub fn connection_managers(listener: &Value) -> impl Iterator<Item = &Value> {
    items(&listener["filter_chains"])
        .chain([&listener["default_filter_chain"]])
        .flat_map(|chain| items(&chain["filters"]))
        .map(|filter| &filter["typed_config"])
        .filter(|typed| is(typed, "HttpConnectionManager"))
}

impl Proxy {
    pub async fn read(address: &str) -> Result<Self> {
        let info = get(address, "/server_info").await?;
        Ok(Self {
            version: info["version"].as_str().unwrap_or_default().to_owned(),
            config: get(address, "/config_dump").await?,
            clusters: get(address, "/clusters?format=json").await?,
            callouts: get(address, "/stats?format=json&filter=weir_callout__").await?,
        })
    }

    /// What lies at `pointer` in each entry of one of the dump's lists.
    fn dumped(&self, list: &str, pointer: &str) -> impl Iterator<Item = &Value> {
        let entries = items(&self.config["configs"]).flat_map(move |dump| items(&dump[list]));
        entries.filter_map(move |entry| entry.pointer(pointer))
    }

    pub fn listeners(&self) -> impl Iterator<Item = &Value> {
        let dynamic = self.dumped("dynamic_listeners", "/active_state/listener");
        self.dumped("static_listeners", "/listener").chain(dynamic)
    }

    /// An HTTP filter's `typed_config`, whether it stands in place or was delivered by itself.
    pub fn typed_config<'p>(&'p self, filter: &'p Value) -> &'p Value {
        let delivered = self.dumped("ecds_filters", "/ecds_filter").find(|found| {
            filter.get("config_discovery").is_some() && found["name"] == filter["name"]
        });
        &delivered.unwrap_or(filter)["typed_config"]
    }

    pub fn route_config<'p>(&'p self, manager: &'p Value) -> &'p Value {
        let discovered = self
            .dumped("dynamic_route_configs", "/route_config")
            .find(|found| found["name"] == manager["rds"]["route_config_name"]);
        discovered.unwrap_or(&manager["route_config"])
    }

    pub fn cluster(&self, name: &str) -> Option<&Value> {
        let dynamic = self.dumped("dynamic_active_clusters", "/cluster");
        self.dumped("static_clusters", "/cluster")
            .chain(dynamic)
            .find(|found| found["name"] == name)
    }

    /// The internal listener that this cluster leads to, if it leads to one.
    pub fn listener_behind(&self, cluster: &Value) -> Option<&Value> {
        let endpoint = &cluster["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"];
        let name =
            endpoint["address"].get("envoy_internal_address")?.get("server_listener_name")?;
        self.listeners().find(|listener| listener["name"] == *name)
    }

    pub fn has_hosts(&self, cluster: &str) -> bool {
        items(&self.clusters["cluster_statuses"])
            .any(|status| status["name"] == cluster && items(&status["host_statuses"]).count() > 0)
    }

    /// How many batches were `answered`, or `failed`, since Envoy started.
    pub fn callouts(&self, outcome: &str) -> u64 {
        items(&self.callouts["stats"])
            .filter(|stat| stat["name"].as_str().is_some_and(|name| name.ends_with(outcome)))
            .filter_map(|stat| stat["value"].as_u64())
            .sum()
    }
}
