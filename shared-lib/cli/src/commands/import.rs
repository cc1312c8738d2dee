//! `weir device import`.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use serde_json::json;
use weir_native::registry::{Applied, DeviceFile, Headings, read_csv};

use crate::{
    files::{EncodingArg, pair},
    output::Output,
    progress::Progress,
    stores::DurableScope,
};

const MAX_REFUSALS_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Or `-` for standard input.
    file: PathBuf,
    #[command(flatten)]
    encoding: EncodingArg,
    /// Read a column under another name, such as `IMEI=device`. May be repeated.
    #[arg(long, value_name = "HEADING=NAME", value_parser = pair)]
    rename: Vec<(String, String)>,
    /// Leave a column out. May be repeated.
    #[arg(long, value_name = "HEADING")]
    skip: Vec<String>,
    /// Check the file and say how it is read, but change nothing.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    scope: DurableScope,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let text = args.encoding.read(&args.file)?;
    let headings = Headings { renamed: args.rename, skipped: args.skip };
    let file = read_csv(&text, &headings).map_err(|fault| {
        let remedy = if fault.is_about_column {
            "; see --rename HEADING=NAME and --skip HEADING"
        } else {
            ""
        };
        anyhow!("{}: {fault}{remedy}. Nothing was imported", args.file.display())
    })?;
    if args.dry_run {
        // A footer such as "Total: 5,," reads as a device, and shows here.
        let mut devices = file.changes().map(|(_, change)| change.device().to_owned());
        let (first, columns) = (devices.next(), Vec::from_iter(file.column_names()));
        let last = devices.last().or(first.clone());
        return output.fields(&json!({ "would_import": file.rows, "columns": columns, "first_device": first, "last_device": last }));
    }
    let (registry, progress) = (args.scope.registry()?, Progress::of("rows"));
    let changes = file.changes().map(|(_, change)| change);
    let applied =
        registry.apply_all(changes, |done| progress.show(done as u64, file.rows as u64)).await;
    drop(progress);
    if applied.count < file.rows {
        bail!(shortfall(&file, &applied));
    }
    output.fields(&json!({ "imported": applied.count }))
}

fn shortfall(file: &DeviceFile, Applied { count, refused, in_doubt, failure }: &Applied) -> String {
    let mut text = format!("{count} of {} rows were imported", file.rows);
    if !refused.is_empty() {
        let first = &refused[..refused.len().min(MAX_REFUSALS_SHOWN)];
        text += &format!(", and {} refused: {}", refused.len(), first.join("; "));
    }
    if let Some((error, (line, _))) =
        failure.as_ref().zip(file.changes().nth(count + refused.len()))
    {
        text += &format!(
            ". A store failed at line {line}: the {in_doubt} rows from there may be in, and no later one is. \
             It is safe to import the file again. {error}"
        );
    }
    text
}
