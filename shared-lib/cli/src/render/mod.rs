//! `weir render`: turns a filter JSON into configuration, so that nobody pastes JSON into YAML.

mod envoy;
mod parts;

use anyhow::Result;

use crate::output::{Output, print, print_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// A whole Envoy configuration, with the filter before one application.
    Envoy(envoy::Args),
}

pub fn run(command: &Command, output: Output) -> Result<()> {
    let document = match command {
        Command::Envoy(args) => envoy::render(args)?,
    };
    if output.json { print_json(&document) } else { print(&serde_saphyr::to_string(&document)?) }
}
