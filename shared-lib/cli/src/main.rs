//! The `weir` program: the service, and the commands for operating it.

mod checks;
mod commands;
mod envoy;
mod files;
mod keys;
mod output;
mod overrides;
mod progress;
mod render;
mod serve;
mod stores;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use commands::{bloom, check, device, doctor, explain, key, limit, migrate, top};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Limits, idempotency and lookups for Envoy and Istio.
///
/// Any URL, token or key may be given as `file:PATH`, to read it from that file.
#[derive(Parser)]
#[command(name = "weir", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print data as JSON.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service that the filter calls.
    Serve(serve::Args),
    /// Make or upgrade Weir's tables in Postgres, as the service does on first use.
    Migrate(migrate::Args),
    /// Check a filter JSON.
    Check(check::Args),
    /// Show the tags, rules, key and fingerprint of a sample request.
    Explain(explain::Args),
    /// Name what is wrong with a running Envoy, or with the stores.
    Doctor(doctor::Args),
    /// Turn a filter JSON into configuration for Envoy or Istio.
    #[command(subcommand)]
    Render(render::Command),
    /// Check a filter JSON, and swap it into a running Envoy.
    Apply(render::ecds::Args),
    /// Print the JSON Schema of the filter JSON.
    Schema,
    /// Inspect and override limits.
    #[command(subcommand)]
    Limit(limit::Command),
    /// Show the busiest and most refused keys.
    Top(top::Args),
    /// Keep the device registry.
    #[command(subcommand)]
    Device(device::Command),
    /// Look at idempotency keys, decide unknown outcomes, and drop finished keys.
    #[command(subcommand)]
    Key(key::Command),
    /// Attach blooms to tables, and look after them.
    #[command(subcommand)]
    Bloom(bloom::Command),
}

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let output = output::Output { json };
    let result = match command {
        Command::Serve(args) => serve::run(args).await,
        Command::Migrate(args) => migrate::run(&args, output).await,
        Command::Check(args) => check::run(&args, output),
        Command::Explain(args) => explain::run(&args, output),
        Command::Doctor(args) => doctor::run(&args, output).await,
        Command::Render(command) => render::run(&command, output),
        Command::Apply(args) => render::ecds::apply(&args, output),
        Command::Schema => output::print_json(&weir_core::config::Policy::schema()),
        Command::Limit(command) => limit::run(command, output).await,
        Command::Top(args) => top::run(args, output).await,
        Command::Device(command) => device::run(command, output).await,
        Command::Key(command) => key::run(command, output).await,
        Command::Bloom(command) => bloom::run(command, output).await,
    };
    match result {
        Err(error) if !output::is_broken_pipe(&error) => {
            eprintln!("weir: {}", output::describe_error(&error));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
