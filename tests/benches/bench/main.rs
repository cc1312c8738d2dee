//! `make bench`. It prints Markdown tables, and panics on a wrong verdict or a fallback.
//!
//! `docs/performance.md` has the method.

mod bloom;
mod chart;
mod commands;
mod contestant;
mod documents;
mod fingerprint;
mod fleet;
mod ledger;
mod limitador;
mod load;
mod machine;
mod mqtt;
mod paths;
mod race;
mod relay;
mod report;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (flags, words): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    // `cargo test --all-targets` starts benchmarks too, without this flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return;
    }
    let mut names = Vec::new();
    let mut is_wanted = |name: &'static str| {
        let wanted = words.is_empty() || words.iter().any(|word| name.contains(word.as_str()));
        names.push((name, wanted));
        wanted
    };
    machine::prepare();

    let mut rows = paths::all();
    rows.retain(|row| is_wanted(row.name));
    if !rows.is_empty() {
        let results = race::run(&rows).await;
        report::paths(&rows, &results);
        chart::write(&rows, &results);
    }
    if is_wanted("mqtt-publishes") {
        mqtt::publishes().await;
    }
    if is_wanted("mqtt-idle") {
        mqtt::idle_connections().await;
    }
    if is_wanted("ledger") {
        ledger::claims().await;
    }
    if is_wanted("fingerprint") {
        fingerprint::in_wasm().await;
    }
    if is_wanted("commands") {
        commands::at_two_sizes().await;
    }
    if is_wanted("preload") {
        bloom::preload().await;
    }
    if is_wanted("penetration") {
        bloom::penetration().await;
    }
    if is_wanted("device-memory") {
        fleet::memory().await;
    }
    let (names, wanted): (Vec<_>, Vec<_>) = names.into_iter().unzip();
    assert!(wanted.contains(&true), "no such row; there are: {}", names.join(" "));
}
