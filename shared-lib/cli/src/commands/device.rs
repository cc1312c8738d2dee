//! `weir device`.

use std::{collections::BTreeMap, io::stdout};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::json;
use weir_core::tags::registry::Find;
use weir_native::registry::{Change, Entry, Registry, write_csv};

use super::import;
use crate::{
    files::pair,
    output::{Output, print_json},
    progress::Progress,
    stores::DurableScope,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the devices that have all of these tags.
    List(Selection),
    /// Show a device's tags, clients and presence.
    Show {
        id: String,
        /// The id is a client's.
        #[arg(long)]
        client: bool,
        #[command(flatten)]
        scope: DurableScope,
    },
    /// Register or change a device, in one atomic step.
    Set {
        device: String,
        /// Tags to set.
        #[arg(value_name = "GROUP=VALUE", value_parser = pair)]
        tags: Vec<(String, String)>,
        /// A tag to remove. May be repeated.
        #[arg(long, value_name = "GROUP")]
        unset: Vec<String>,
        /// A client id to bind to the device. May be repeated.
        #[arg(long, value_name = "CLIENT")]
        bind: Vec<String>,
        /// A client id to unbind. May be repeated.
        #[arg(long, value_name = "CLIENT")]
        unbind: Vec<String>,
        #[command(flatten)]
        scope: DurableScope,
    },
    /// Remove a device and its bindings.
    Delete {
        device: String,
        #[command(flatten)]
        scope: DurableScope,
    },
    /// Register devices from a CSV file with the columns `device`, `client`, and a tag group each.
    Import(import::Args),
    /// Print the devices that have all of these tags, as a CSV file that imports again unchanged.
    Export(Selection),
}

#[derive(clap::Args)]
pub struct Selection {
    /// Default: every device. `GROUP=` picks those with no value in that group.
    #[arg(value_name = "GROUP=VALUE", value_parser = pair)]
    tags: Vec<(String, String)>,
    #[command(flatten)]
    scope: DurableScope,
}

/// A device without its presence, which a scan cannot tell.
#[derive(Serialize)]
struct Row<'e> {
    id: &'e str,
    tags: &'e BTreeMap<String, String>,
    clients: &'e [String],
}

pub async fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Show { id, client, scope } => {
            let registry = scope.registry()?;
            // If this fails, the answer comes from whichever store can give it.
            _ = registry.sync().await;
            show(&registry, if client { Find::Client(id) } else { Find::Device(id) }, output).await
        }
        Command::Set { device, tags, unset, bind, unbind, scope } => {
            let (registry, mut change) = (scope.registry()?, Change::to(&device)?);
            tags.iter().try_for_each(|(group, value)| change.set(group, value))?;
            unset.iter().try_for_each(|group| change.unset(group))?;
            bind.iter().try_for_each(|client| change.bind(client))?;
            unbind.iter().try_for_each(|client| change.unbind(client))?;
            registry.apply([change]).await?;
            show(&registry, Find::Device(device), output).await
        }
        Command::Delete { device, scope } => {
            scope.registry()?.apply([Change::to(&device)?.delete()]).await?;
            output.fields(&json!({ "deleted": device }))
        }
        Command::Import(args) => import::run(args, output).await,
        Command::List(selection) => {
            output.table(&rows(&selection.find().await?), "There are no such devices.")
        }
        Command::Export(selection) if output.json => print_json(&rows(&selection.find().await?)),
        Command::Export(selection) => Ok(write_csv(&selection.find().await?, stdout())?),
    }
}

fn rows(devices: &[Entry]) -> Vec<Row<'_>> {
    devices
        .iter()
        .map(|it| Row { id: &it.device.id, tags: &it.device.tags, clients: &it.clients })
        .collect()
}

impl Selection {
    async fn find(mut self) -> Result<Vec<Entry>> {
        self.tags.iter_mut().for_each(|(group, _)| group.make_ascii_lowercase());
        ensure!(
            self.tags.iter().all(|(group, _)| group != "presence"),
            "only `weir device show` tells a device's presence"
        );
        let has_tags = |entry: &Entry| {
            let has = |(group, value): &(String, String)| match &**group {
                "device" => entry.device.id == *value,
                "client" => {
                    entry.clients.contains(value) || entry.clients.is_empty() && value.is_empty()
                }
                _ => entry.device.tags.get(group).map_or("", |it| it) == value,
            };
            self.tags.iter().all(has)
        };
        let progress = Progress::of("devices");
        Ok(self.scope.registry()?.all(has_tags, |read, total| progress.show(read, total)).await?)
    }
}

async fn show(registry: &Registry, query: Find, output: Output) -> Result<()> {
    output
        .fields(&registry.find(&[query]).await?.pop().flatten().context("there is no such device")?)
}
