//! `weir migrate`.

use anyhow::{Context, Result};
use serde_json::json;

use crate::{output::Output, stores::PostgresArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    postgres: PostgresArgs,
}

pub async fn run(args: &Args, output: Output) -> Result<()> {
    weir_native::migrate_all(&args.postgres.open()?.context("expected --postgres")?).await?;
    output.fields(&json!({ "schema": "up to date" }))
}
