//! `weir key`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::{
    files::{pair, read_text},
    keys::{KeyState, Keys, Known},
    output::Output,
    stores::{LedgerArgs, Scope},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the newest keys in the Postgres ledger.
    List {
        #[arg(long)]
        state: Option<KeyState>,
        #[arg(long, default_value_t = 50)]
        count: u32,
        #[command(flatten)]
        stores: Stores,
    },
    /// Show one key, from either store, with the status of its stored answer.
    Show(Target),
    /// Decide a key whose outcome is unknown, once you have looked in the application.
    #[command(group = clap::ArgGroup::new("finding").required(true))]
    Resolve {
        #[command(flatten)]
        target: Target,
        /// The request did not run, so let its next retry run.
        #[arg(long, group = "finding")]
        not_run: bool,
        /// The request ran. Retries are told so, or get the answer that you give.
        #[arg(long, group = "finding")]
        ran: bool,
        /// The status of the answer to replay.
        #[arg(long, conflicts_with = "not_run", value_parser = clap::value_parser!(u16).range(200..600))]
        status: Option<u16>,
        /// A file with the JSON body of that answer.
        #[arg(long, value_name = "FILE", requires = "status")]
        body: Option<PathBuf>,
    },
    /// Drop a finished key and its stored answer, so that a request with that key runs again.
    /// A proxy that has just replayed it may go on for five seconds.
    Forget(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// As in a refusal's `key` or in `weir key list`. With tags, the client's Idempotency-Key.
    key: String,
    /// Who sent that Idempotency-Key: each of the rule's `caller` tags.
    #[arg(value_name = "TAG=VALUE", value_parser = pair)]
    caller: Vec<(String, String)>,
    /// The issuer of the tags that come from a JWT.
    #[arg(long, requires = "caller")]
    issuer: Option<String>,
    /// KEY is the id of one of this consumer's messages.
    #[arg(long, value_name = "NAME")]
    consumer: Option<String>,
    #[command(flatten)]
    stores: Stores,
}

#[derive(clap::Args)]
pub struct Stores {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    ledger: LedgerArgs,
}

impl Stores {
    fn open(self) -> Result<Keys> {
        Ok(Keys {
            stores: self.ledger.open(self.scope.redis.open()?)?,
            namespace: self.scope.namespace,
        })
    }
}

impl Target {
    fn open(self) -> Result<(Keys, Known)> {
        let Self { key: text, caller, issuer, consumer, stores } = self;
        Ok((stores.open()?, Known { text, caller: caller.into_iter().collect(), issuer, consumer }))
    }
}

pub async fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::List { state, count, stores } => {
            output.table(&stores.open()?.list(state, count).await?, "There are no such keys.")
        }
        Command::Show(target) => {
            let (keys, known) = target.open()?;
            output.fields(&keys.show(&known).await?)
        }
        Command::Resolve { target, ran, status, body, .. } => {
            let ((keys, known), body) =
                (target.open()?, body.as_deref().map(read_text).transpose()?);
            keys.resolve(&known, ran, status.map(|status| (status, body))).await?;
            output.fields(&json!({ "resolved": if ran { "ran" } else { "not run" } }))
        }
        Command::Forget(target) => {
            let (keys, known) = target.open()?;
            keys.forget(&known).await?;
            output.fields(&json!({ "forgotten": known.text }))
        }
    }
}
