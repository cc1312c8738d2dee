//! `weir render`: turns a filter JSON into configuration, so that nobody pastes JSON into YAML.

mod envoy;
mod istio;
mod parts;
mod reporter;

use std::str::FromStr;

use anyhow::Result;

use crate::output::{Output, print, print_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// A whole Envoy configuration, with the filter before one application.
    Envoy(envoy::Args),
    /// An EnvoyFilter for the sidecars of a workload, or for an ingress gateway.
    Istio(istio::Args),
    /// The HTTP filter with which a backend's own Envoy says whether it sent a keyed request on.
    Reporter(reporter::Args),
}

pub fn run(command: &Command, output: Output) -> Result<()> {
    let document = match command {
        Command::Envoy(args) => envoy::render(args)?,
        Command::Istio(args) => istio::render(args)?,
        Command::Reporter(args) => reporter::render(args),
    };
    if output.json { print_json(&document) } else { print(&serde_saphyr::to_string(&document)?) }
}

#[derive(Clone)]
struct Address {
    host: String,
    port: u16,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = parts.ok_or("expected HOST:PORT")?;
        Ok(Self { host: host.trim_matches(['[', ']']).to_owned(), port })
    }
}
