//! `weir render`: turns a filter JSON into configuration, so that nobody pastes JSON into YAML.

mod base;
mod detach;
pub mod ecds;
mod envoy;
mod envoy_filter;
mod health_check;
mod host_port;
mod install;
mod istio;
mod parts;
mod placement;
mod proxies;
mod reporter;

use anyhow::Result;
use serde_json::to_value;

use crate::output::{Output, print, print_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Your own Envoy configuration with Weir added, or a whole one for one application.
    Envoy(Box<envoy::Args>),
    /// An EnvoyFilter for the sidecars of a workload, a gateway or a waypoint.
    Istio(Box<istio::Args>),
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
