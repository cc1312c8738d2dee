//! `weir key`.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use weir::{
    Name,
    idempotency::{Entry, Idempotency, Resolution},
};
use weir_core::{
    digest::Digest,
    http::{Answer, Headers},
    idempotency::State,
};

use crate::{
    files::read_text,
    output::{Output, format_time},
    stores::{LedgerArgs, Scope},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the newest keys in the Postgres ledger.
    List {
        #[arg(long, value_parser = ["running", "unknown", "done"])]
        state: Option<String>,
        #[arg(long, default_value_t = 50)]
        count: u32,
        #[command(flatten)]
        stores: Stores,
    },
    /// Show one key, from either store.
    Show {
        /// As in a refusal's `key`, or in `weir key list`.
        key: Digest,
        #[command(flatten)]
        stores: Stores,
    },
    /// Decide a key whose outcome is unknown, once you have looked in the application.
    #[command(group = clap::ArgGroup::new("finding").required(true))]
    Resolve {
        key: Digest,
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
        #[command(flatten)]
        stores: Stores,
    },
}

#[derive(clap::Args)]
pub struct Stores {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    ledger: LedgerArgs,
}

impl Stores {
    fn open(self) -> Result<(Idempotency, Name)> {
        Ok((self.ledger.open(self.scope.redis.open()?)?, self.scope.namespace))
    }
}

pub async fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::List { state, count, stores } => {
            let (keys, namespace) = stores.open()?;
            let entries = keys.list(&namespace, state.as_deref(), count).await?;
            let rows = entries.iter().map(|entry| describe(&keys, &namespace, entry));
            output.table(&rows.collect::<Vec<_>>(), "There are no such keys.")
        }
        Command::Show { key, stores } => {
            let (keys, namespace) = stores.open()?;
            let entry = keys.find(&namespace, key).await?.context("there is no such key")?;
            let mut fields = describe(&keys, &namespace, &entry);
            let expires = SystemTime::now() + Duration::from_micros(entry.record.expires_in);
            fields["expires"] = format_time(expires).into();
            fields["store"] = json!(entry.store);
            fields["fingerprint"] = entry.record.fingerprint.to_string().into();
            fields["recovery"] = entry.recovery.into();
            fields["replayable"] = matches!(entry.record.state, State::Done(Some(_))).into();
            output.fields(&fields)
        }
        Command::Resolve { key, ran, status, body, stores, .. } => {
            let body = body.as_deref().map(read_text).transpose()?.map(String::into_bytes);
            let headers =
                Headers::from_iter(body.iter().map(|_| ("content-type", "application/json")));
            let answer = status
                .map(|status| Answer::new(status, headers, body.unwrap_or_default()).encode());
            let (keys, namespace) = stores.open()?;
            keys.resolve(
                &namespace,
                key,
                if ran { Resolution::Ran(answer) } else { Resolution::DidNotRun },
            )
            .await?;
            output.fields(&json!({ "resolved": if ran { "ran" } else { "not run" } }))
        }
    }
}

fn describe(keys: &Idempotency, namespace: &Name, entry: &Entry) -> Value {
    let state = match entry.record.state {
        State::Running => "running",
        State::Unknown => "unknown",
        State::Done(_) => "done",
    };
    let note = keys.note(namespace, entry);
    let note = note.as_deref().unwrap_or("(sealed; give its --answer-key to read it)");
    json!({ "key": entry.key.to_string(), "state": state, "claimed": format_time(entry.claimed), "request": note })
}
