//! `weir doctor`: reads a running Envoy and the stores, and changes nothing.

mod envoy;
mod http;
mod service;
mod stores;
mod version;

use anyhow::{Result, ensure};

use crate::{
    checks::{Level, Report},
    output::Output,
    stores::{PostgresArgs, RedisArgs, SourceArgs},
};

#[derive(clap::Args)]
#[command(mut_arg("redis", |redis| redis.required(false)))]
pub struct Args {
    /// Envoy's admin endpoint, such as 127.0.0.1:9901. Istio's is on port 15000.
    #[arg(long, value_name = "HOST:PORT", required_unless_present = "redis")]
    envoy: Option<String>,
    #[command(flatten)]
    redis: Option<RedisArgs>,
    #[command(flatten)]
    postgres: PostgresArgs,
    #[command(flatten)]
    sources: SourceArgs,
}

pub async fn run(args: &Args, output: Output) -> Result<()> {
    let mut report = Report::default();
    let mut configs = Vec::new();
    if let Some(address) = &args.envoy {
        match envoy::check(address, &mut report).await {
            Ok(found) => configs = found,
            Err(error) => report.add(Level::Problem, "envoy", format!("{error:#}")),
        }
    }
    let redis = args.redis.as_ref().map(RedisArgs::open).transpose()?;
    match (args.postgres.open()?, &redis) {
        (Some(postgres), _) => stores::check_schema(&postgres, &configs, &mut report).await,
        (None, Some(redis)) => stores::check_persistence(redis, &mut report).await,
        (None, None) => {}
    }
    stores::check(redis, args.sources.open(&args.postgres)?, &configs, &mut report).await;
    if args.envoy.is_none() {
        report.add(Level::Warning, "envoy", "no proxy was checked; give --envoy");
    }

    output.table(&report.0, "")?;
    let problems = report.0.iter().filter(|finding| finding.level == Level::Problem).count();
    ensure!(problems == 0, "problems found: {problems}");
    Ok(())
}
