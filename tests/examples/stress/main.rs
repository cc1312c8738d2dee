//! `make stress`: floods and partial failures on the real parts, under default settings.

mod answers;
mod failures;
mod fleet;
mod floods;
mod load;

use std::{env, panic::AssertUnwindSafe, process::ExitCode};

use futures_util::FutureExt;
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use weir_tests::Process;

use load::{Scale, Verdict};

#[tokio::main]
async fn main() -> ExitCode {
    let only = env::args().nth(1).unwrap_or_default();
    let scale = Scale(env::args().nth(2).map_or(1.0, |it| it.parse().expect("expected a scale")));
    let (_, max_files) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, max_files, max_files).unwrap();

    let mut scenarios = vec![
        ("connections", floods::connections(scale).boxed_local()),
        ("replica-killed", failures::lost_replica(scale, Process::kill).boxed_local()),
        ("replica-frozen", failures::lost_replica(scale, Process::freeze).boxed_local()),
        ("document", floods::readers_of_one_document(scale).boxed_local()),
        ("neighbour", answers::large_beside_small(scale).boxed_local()),
        ("redis-memory", answers::more_than_redis_holds(scale).boxed_local()),
        ("unread", answers::never_read(scale).boxed_local()),
        ("cluster", failures::hung_primary(scale).boxed_local()),
    ];
    let names: Vec<_> = scenarios.iter().map(|(name, _)| *name).collect();
    scenarios.retain(|(name, _)| name.contains(&only));
    assert!(!scenarios.is_empty(), "expected a part of one of {names:?}");

    println!("| Scenario | Input | Result | Promise |\n|---|---|---|---|");
    let mut status = ExitCode::SUCCESS;
    for (name, scenario) in scenarios {
        let verdict = AssertUnwindSafe(scenario).catch_unwind().await;
        match &verdict {
            Ok(Verdict { input, result, held }) => {
                let promise = if *held { "held" } else { "**broken**" };
                println!("| `{name}` | {input} | {result} | {promise} |");
            }
            Err(_) => println!("| `{name}` | | It panicked | **unknown** |"),
        }
        if !verdict.is_ok_and(|verdict| verdict.held) {
            status = ExitCode::FAILURE;
        }
    }
    status
}
