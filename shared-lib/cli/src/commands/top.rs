//! `weir top`.

use std::{
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::Result;
use serde_json::json;
use weir_core::tags::describe;

use super::limit::operator;
use crate::{output::Output, stores::Scope};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Put the most refused first, and not the busiest.
    #[arg(long)]
    refused: bool,
    /// How many keys to show.
    #[arg(long, default_value_t = 20)]
    count: usize,
    /// Print once. This is the default unless the output is a terminal.
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    scope: Scope,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let operator = operator(args.scope)?;
    let is_live = !args.once && !output.json && stdout().is_terminal();
    loop {
        let mut keys = operator.busiest().await?;
        if args.refused {
            keys.sort_by(|a, b| b.refused_per_second.total_cmp(&a.refused_per_second));
        }
        let rounded = |rate: f64| (rate * 10.0).round() / 10.0;
        let rows = keys.iter().take(args.count).map(|key| {
            json!({
                "limit": key.limit,
                "key": describe(&key.subject),
                "per_second": rounded(key.requests_per_second),
                "refused_per_second": rounded(key.refused_per_second),
                "remaining": key.remaining,
                "size": key.size,
            })
        });
        if is_live {
            write!(stdout(), "{CLEAR_SCREEN}")?;
        }
        output
            .table(&rows.collect::<Vec<_>>(), "No request was charged in the last few seconds.")?;
        if !is_live {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
