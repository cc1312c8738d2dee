//! The canonical fingerprint in Wasm, against one made through `serde_json::Value`.

use std::fs;

use tokio::process::Command;
use weir_tests::tools;

use crate::{
    documents,
    machine::{self, Cores, output_of},
    race::{ROUNDS, median},
    report::{heading, met},
};

pub async fn in_wasm() {
    machine::run_on(Cores::Envoy);
    heading("JSON | Weir µs | Through `Value` µs | SHA-256 alone µs | Ratio | At least 3x");
    for kilobytes in [1, 256] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, documents::order(kilobytes)).unwrap();
        let mut node = Command::new(tools::tool("node"));
        // Only the optimising compiler, as in Envoy.
        node.arg("--no-liftoff")
            .arg(tools::repository().join("tests/benches/bench/fingerprint.mjs"));
        node.arg(machine::wasm_module()).arg(file.path()).arg(ROUNDS.to_string());
        let rounds: Vec<[f64; 3]> = serde_json::from_str(&output_of(&mut node).await).unwrap();
        let [own, value, hash] = [0, 1, 2].map(|way| median(rounds.iter().map(|round| round[way])));
        let ratio = median(rounds.iter().map(|[own, value, _]| value / own));
        let met = met(ratio >= 3.0);
        println!("| {kilobytes} KB | {own:.1} | {value:.1} | {hash:.1} | {ratio:.2}x | {met} |");
    }
}
