//! `weir device`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;
use weir::registry::{Change, Registry, read_csv};
use weir_core::tags::registry::Find;

use crate::{
    files::{pair, read_text},
    output::Output,
    stores::DurableScope,
};

#[derive(clap::Subcommand)]
pub enum Command {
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
    Import {
        /// Or `-` for standard input.
        file: PathBuf,
        #[command(flatten)]
        scope: DurableScope,
    },
}

pub async fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Show { id, client, scope } => {
            let registry = registry(scope)?;
            // If this fails, the answer comes from whichever store can give it.
            _ = registry.sync().await;
            show(&registry, if client { Find::Client(id) } else { Find::Device(id) }, output).await
        }
        Command::Set { device, tags, unset, bind, unbind, scope } => {
            let (registry, mut change) = (registry(scope)?, Change::to(&device)?);
            tags.iter().try_for_each(|(group, value)| change.set(group, value))?;
            unset.iter().try_for_each(|group| change.unset(group))?;
            bind.iter().try_for_each(|client| change.bind(client))?;
            unbind.iter().try_for_each(|client| change.unbind(client))?;
            registry.apply([change]).await?;
            show(&registry, Find::Device(device), output).await
        }
        Command::Delete { device, scope } => {
            registry(scope)?.apply([Change::to(&device)?.delete()]).await?;
            output.fields(&json!({ "deleted": device }))
        }
        Command::Import { file, scope } => {
            let text = read_text(&file)?;
            let changes = read_csv(&text).with_context(|| file.display().to_string())?;
            let imported = registry(scope)?.apply(changes).await;
            let imported =
                imported.context("only part of the file is in; it is safe to import again")?;
            output.fields(&json!({ "imported": imported }))
        }
    }
}

fn registry(stores: DurableScope) -> Result<Registry> {
    let (store, scope) = (stores.store()?, stores.scope);
    Ok(Registry::new(scope.redis.open()?, scope.namespace).with_store(store))
}

async fn show(registry: &Registry, query: Find, output: Output) -> Result<()> {
    output
        .fields(&registry.find(&[query]).await?.pop().flatten().context("there is no such device")?)
}
