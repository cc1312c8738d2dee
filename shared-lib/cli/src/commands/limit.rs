//! `weir limit`.

use anyhow::Result;
use serde_json::json;
use weir_core::config::Span;
use weir_native::limits::{self, Operator};

use super::usage;
use crate::{
    files::pair,
    output::{Output, format_epoch, print, print_json},
    overrides::{self, Terms},
    stores::{DurableScope, Scope},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the limits that traffic has been charged to, and the overrides.
    List(DurableScope),
    /// Show what one device, product or tenant has left.
    Show(Target),
    /// Give one key, some keys or all of them another quota.
    Set {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        terms: SetArgs,
    },
    /// Remove an override, and leave what has been used.
    Unset(Target),
    /// Remove any override, and give one key its whole quota back.
    Reset(Target),
    /// Export what each key has used of calendar quotas, in this period and the last, as CSV or JSON.
    Usage(usage::Args),
}

#[derive(clap::Args)]
pub struct Target {
    /// The limit's name.
    limit: String,
    /// Values of the limit's `per` tags. One that is left out, or is `*`, may be any.
    #[arg(value_name = "TAG=VALUE", value_parser = pair)]
    subject: Vec<(String, String)>,
    /// The issuer of the tags that come from a JWT. Default: the last one seen.
    #[arg(long)]
    issuer: Option<String>,
    #[command(flatten)]
    scope: DurableScope,
}

#[derive(clap::Args)]
pub struct SetArgs {
    /// The most in a period, or at once. 0 blocks.
    #[arg(long, conflicts_with_all = ["rate", "capacity"], required_unless_present = "rate")]
    max: Option<u64>,
    /// A cell's rate.
    #[arg(long)]
    rate: Option<u32>,
    /// A cell's capacity. Default: its rate.
    #[arg(long, requires = "rate")]
    capacity: Option<u32>,
    /// Default: the limit's own.
    #[arg(long, value_name = "TIME")]
    period: Option<Span>,
    /// How long the override lasts. Default: 1h.
    #[arg(long = "for", value_name = "TIME")]
    ttl: Option<Span>,
    /// Keep the override until it is removed.
    #[arg(long, conflicts_with = "ttl")]
    permanent: bool,
}

pub async fn run(command: Command, output: Output) -> Result<()> {
    let (operator, target) = match command {
        Command::List(scope) => return list(&durable_operator(scope)?, output).await,
        Command::Usage(args) => return usage::run(args, output).await,
        Command::Show(target) => target.find().await?,
        Command::Unset(target) => {
            let (operator, target) = target.find().await?;
            operator.unset(&target).await?;
            (operator, target)
        }
        Command::Reset(target) => {
            let (operator, target) = target.find().await?;
            operator.reset(&target).await?;
            (operator, target)
        }
        Command::Set { target, terms: SetArgs { max, rate, capacity, period, ttl, permanent } } => {
            let (operator, target) = target.find().await?;
            Terms { max, rate, capacity, period, ttl, permanent }.set(&operator, &target).await?;
            (operator, target)
        }
    };
    output.fields(&overrides::standing(&operator, &target).await?)
}

pub fn operator(scope: Scope) -> Result<Operator> {
    Ok(Operator::new(scope.redis.open()?, scope.namespace))
}

fn durable_operator(stores: DurableScope) -> Result<Operator> {
    let store = stores.store()?;
    Ok(operator(stores.scope)?.with_store(store))
}

impl Target {
    async fn find(self) -> Result<(Operator, limits::Target)> {
        let (operator, subject) =
            (durable_operator(self.scope)?, self.subject.into_iter().collect());
        let target = operator.target(&self.limit, subject, self.issuer.as_deref()).await?;
        Ok((operator, target))
    }
}

async fn list(operator: &Operator, output: Output) -> Result<()> {
    let limits = operator.limits().await?.into_iter().map(|limit| {
        let per = Vec::from_iter(limit.per.keys());
        json!({ "limit": limit.name, "quota": limit.quota.to_string(), "per": per, "seen": format_epoch(limit.seen) })
    });
    let (limits, overrides) = (Vec::from_iter(limits), overrides::list(operator).await?);
    if output.json {
        return print_json(&json!({ "limits": limits, "overrides": overrides }));
    }
    output.table(&limits, "No request has been charged to a limit lately.")?;
    print("")?;
    output.table(&overrides, "There are no overrides.")
}
