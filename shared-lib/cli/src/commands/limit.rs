//! `weir limit`.

use anyhow::{Result, bail};
use serde_json::json;
use weir::limits::{Counter, Operator};
use weir_core::{
    config::Span,
    limits::{Algorithm, Quota},
};

use crate::{
    files::pair,
    output::{Output, format_duration, format_epoch, print, print_json},
    stores::{DurableScope, Scope},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the limits that traffic has been charged to, and the overrides.
    List(DurableScope),
    /// Show what one device, product or tenant has left.
    Show(Target),
    /// Give one device, product or tenant another quota, for a time.
    Set {
        #[command(flatten)]
        target: Target,
        /// A window's most requests.
        #[arg(long, conflicts_with_all = ["rate", "capacity"], required_unless_present = "rate")]
        max: Option<u32>,
        /// A cell's rate.
        #[arg(long)]
        rate: Option<u32>,
        /// A cell's capacity. Default: its rate.
        #[arg(long, requires = "rate")]
        capacity: Option<u32>,
        /// Default: the limit's own.
        #[arg(long, value_name = "TIME")]
        period: Option<Span>,
        /// How long the override lasts.
        #[arg(long = "for", value_name = "TIME", default_value = "1h")]
        ttl: Span,
    },
    /// Remove any override, and give the whole quota back.
    Reset(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// The limit's name.
    limit: String,
    /// A value for each of the limit's `per` tags.
    #[arg(value_name = "TAG=VALUE", value_parser = pair)]
    subject: Vec<(String, String)>,
    /// The issuer of the tags that come from a JWT. Default: the last one seen.
    #[arg(long)]
    issuer: Option<String>,
    #[command(flatten)]
    scope: DurableScope,
}

pub async fn run(command: Command, output: Output) -> Result<()> {
    let (operator, counter) = match command {
        Command::List(scope) => return list(&durable_operator(scope)?, output).await,
        Command::Show(target) => target.find().await?,
        Command::Reset(target) => {
            let (operator, counter) = target.find().await?;
            operator.reset(&counter).await?;
            (operator, counter)
        }
        Command::Set { target, max, rate, capacity, period, ttl } => {
            let (operator, counter) = target.find().await?;
            let period = period.map_or(counter.configured().period(), Span::micros);
            let quota = match (max, rate) {
                // So that `--max` also serves for a limit that is a cell.
                (Some(max), _) if counter.configured().algorithm() == Algorithm::Cell => {
                    Quota::cell(max, period, max)
                }
                (Some(max), _) => Quota::window(max, period),
                (_, Some(rate)) => Quota::cell(rate, period, capacity.unwrap_or(rate)),
                (None, None) => bail!("expected --max or --rate"),
            };
            operator.set(&counter, quota?, ttl.duration()).await?;
            (operator, counter)
        }
    };
    let (verdict, overridden) = operator.inspect(&counter).await?;
    output.fields(&json!({
        "quota": counter.configured().to_string(),
        "override": overridden.as_ref().map(|found| found.quota.to_string()),
        "override_expires": overridden.map(|found| format_epoch(found.expires)),
        "remaining": verdict.remaining,
        "full_in": format_duration(verdict.reset),
    }))
}

pub fn operator(scope: Scope) -> Result<Operator> {
    Ok(Operator::new(scope.redis.open()?, scope.namespace))
}

fn durable_operator(stores: DurableScope) -> Result<Operator> {
    let store = stores.store()?;
    Ok(operator(stores.scope)?.with_store(store))
}

impl Target {
    async fn find(self) -> Result<(Operator, Counter)> {
        let (operator, subject) =
            (durable_operator(self.scope)?, self.subject.into_iter().collect());
        let counter = operator.counter(&self.limit, subject, self.issuer.as_deref()).await?;
        Ok((operator, counter))
    }
}

async fn list(operator: &Operator, output: Output) -> Result<()> {
    let limits = operator.limits().await?.into_iter().map(|limit| {
        let per = Vec::from_iter(limit.per.keys());
        json!({ "limit": limit.name, "quota": limit.quota.to_string(), "per": per, "seen": format_epoch(limit.seen) })
    });
    let overrides = operator.overrides().await?.into_iter().map(|found| {
        let (quota, expires) = (found.quota.to_string(), format_epoch(found.expires));
        json!({ "override_of": found.limit, "for": found.subject, "quota": quota, "expires": expires })
    });
    let (limits, overrides): (Vec<_>, Vec<_>) = (limits.collect(), overrides.collect());
    if output.json {
        return print_json(&json!({ "limits": limits, "overrides": overrides }));
    }
    output.table(&limits, "No request has been charged to a limit lately.")?;
    print("")?;
    output.table(&overrides, "There are no overrides.")
}
