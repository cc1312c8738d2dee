//! `weir render`: turns a filter JSON into configuration, so that nobody pastes JSON into YAML.

mod detach;
mod envoy;
mod envoy_filter;
mod health_check;
mod host_port;
mod istio;
mod parts;
mod reporter;

use anyhow::Result;
use serde_json::to_value;

use crate::output::{Output, print, print_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// A whole Envoy configuration, with the filter before one application.
    Envoy(envoy::Args),
    /// An EnvoyFilter for the sidecars of a workload, or for an ingress gateway.
    Istio(istio::Args),
    /// The EnvoyFilter with which a namespace's proxies eject a lost replica of the service.
    HealthCheck(health_check::Args),
    /// The HTTP filter with which a backend's own Envoy says whether it sent a keyed request on.
    Reporter(reporter::Args),
}

pub fn run(command: &Command, output: Output) -> Result<()> {
    let document = match command {
        Command::Envoy(args) => to_value(envoy::render(args)?),
        Command::Istio(args) => to_value(istio::render(args)?),
        Command::HealthCheck(args) => to_value(health_check::for_istio(args)),
        Command::Reporter(args) => match reporter::for_istio(args) {
            Some(envoy_filter) => to_value(envoy_filter),
            None => to_value(reporter::filter()),
        },
    }?;
    if output.json { print_json(&document) } else { print(&serde_saphyr::to_string(&document)?) }
}
