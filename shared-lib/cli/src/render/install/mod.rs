//! Adds Weir to an Envoy configuration. It first takes out what an earlier run added, and otherwise
//! only raises or fills in settings, so a second run changes nothing.

mod clusters;
mod http;
mod jwt;
mod listeners;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use weir_core::{
    config::{Policy, Protocol, Span},
    idempotency::carried,
};

pub use listeners::{filter_lists, is_weir, suffix_of};

use super::{host_port::HostPort, parts};
use crate::{
    checks::search::items_mut,
    envoy::{
        any::to_json, http_filters::DataSource, network_filters::TcpProxy, wasm::AsyncDataSource,
    },
};

#[derive(clap::Args)]
#[group(id = "install")]
pub struct Args {
    /// Guard only this listener, given by its name or its port. May be repeated. Default: each that
    /// serves HTTP and is not OUTBOUND; for MQTT, the only one with a `tcp_proxy`.
    #[arg(long = "listener", value_name = "NAME", requires = "into")]
    listeners: Vec<String>,
    /// Where Envoy finds weir.wasm. Default: beside this program.
    #[arg(long, value_name = "PATH")]
    module: Option<String>,
    /// Where `weir serve` is. Repeat it for each replica, or give a name that resolves to them all.
    /// Default: where the configuration already has it, or else 127.0.0.1:7070.
    #[arg(long, value_name = "HOST:PORT")]
    service: Vec<HostPort>,
    /// End a stream on which nothing has happened for this long, as one does whose filter has
    /// trapped. Default: 5m, or just over the longest `detach.timeout`; for MQTT, 1h.
    #[arg(long, value_name = "TIME")]
    pub idle_timeout: Option<Span>,
    #[command(flatten)]
    jwt: jwt::Args,
}

pub struct Installation<'a> {
    args: &'a Args,
    module: String,
    detach_target: &'static str,
    /// What was changed of the user's own settings.
    notes: BTreeSet<String>,
}

impl<'a> Installation<'a> {
    /// Each of `filters` is a filter JSON, parsed and as it was written. Gives the notes.
    pub fn run(
        args: &'a Args,
        filters: &[(Policy, String)],
        bootstrap: &mut Value,
    ) -> Result<BTreeSet<String>> {
        let module = match &args.module {
            Some(path) => path.clone(),
            None => std::env::current_exe()?.with_file_name("weir.wasm").display().to_string(),
        };
        let mut installation =
            Self { args, module, detach_target: carried::TARGET_LISTENER, notes: BTreeSet::new() };
        listeners::check_choice(bootstrap, &args.listeners)?;
        for (config, json) in filters {
            installation.add_service(bootstrap, config)?;
            match config.protocol {
                Protocol::Http => installation.add_http(bootstrap, config, json)?,
                Protocol::Mqtt => installation.add_mqtt(bootstrap, config, json)?,
            }
        }
        Ok(installation.notes)
    }

    fn add_mqtt(&self, bootstrap: &mut Value, config: &Policy, json: &str) -> Result<()> {
        let chosen =
            listeners::choose::<TcpProxy>(bootstrap, &self.args.listeners, Protocol::Mqtt)?;
        ensure!(
            chosen.len() == 1 || !self.args.listeners.is_empty(),
            "several listeners have a `tcp_proxy`; name those for MQTT with --listener"
        );
        for chain in chosen.into_iter().flat_map(listeners::chains) {
            let filters = chain
                .get_mut("filters")
                .and_then(Value::as_array_mut)
                .context("a chain has no filters")?;
            filters.retain(|filter| !is_weir(filter));
            if let Some(place) = filters.iter().position(listeners::has_type::<TcpProxy>) {
                filters.insert(place, self.weir_filter(listeners::MQTT_FILTER, config, json));
            }
        }
        Ok(())
    }

    fn weir_filter(&self, name: &str, config: &Policy, json: &str) -> Value {
        let code = AsyncDataSource::Local(DataSource::Filename(self.module.clone()));
        to_json(&parts::weir_filter(
            name,
            listeners::HTTP_FILTER,
            config,
            json,
            code,
            self.detach_target,
        ))
    }

    fn note(&mut self, change: impl Into<String>) {
        self.notes.insert(change.into());
    }
}

/// A list that is made if it is absent.
fn list_mut<'v>(json: &'v mut Value, name: &str) -> Result<&'v mut Vec<Value>> {
    if json[name].is_null() {
        json[name] = Value::Array(Vec::new());
    }
    json[name].as_array_mut().with_context(|| format!("expected a list in `{name}`"))
}

fn resources<'v>(
    bootstrap: &'v mut Value,
    kind: &str,
) -> impl Iterator<Item = &'v mut Value> + use<'v> {
    bootstrap.get_mut("static_resources").map(|all| items_mut(all, kind)).into_iter().flatten()
}
