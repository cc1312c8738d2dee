//! `weir check`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::{
    files::read_config,
    output::{Output, print, print_json},
};

#[derive(clap::Args)]
pub struct Args {
    /// The filter JSON, or `-` for standard input.
    file: PathBuf,
}

pub fn run(args: &Args, output: Output) -> Result<()> {
    let (config, _) = read_config(&args.file)?;
    let (namespace, advice) = (&*config.namespace, config.advice());
    let (limits, idempotency, lookups) =
        (config.limits.len(), config.idempotency.len(), config.lookups.len());
    if output.json {
        let rules = json!({ "limits": limits, "idempotency": idempotency, "lookups": lookups });
        return print_json(&json!({ "namespace": namespace, "rules": rules, "advice": advice }));
    }
    print(&format!(
        "ok: namespace {namespace}; limits: {limits}, idempotency: {idempotency}, lookups: {lookups}"
    ))?;
    advice.iter().try_for_each(|finding| print(&format!("note: {finding}")))
}
