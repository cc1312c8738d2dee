//! `weir top`.

use std::{
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::Result;

use super::limit::operator;
use crate::{output::Output, overrides, stores::Scope};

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
        let rows = overrides::top(&operator, args.count, args.refused).await?;
        if is_live {
            write!(stdout(), "{CLEAR_SCREEN}")?;
        }
        output.table(&rows, "No request was charged in the last few seconds.")?;
        if !is_live {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
