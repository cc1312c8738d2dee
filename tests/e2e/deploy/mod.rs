//! What an operator deploys: rendered configuration, Istio, `weir doctor` and monitoring.
//!
//! The scripts beside these files need Docker or Kubernetes; `envoy/deploy.mk` runs them.

mod clusters;
pub mod doctor;
mod drain;
mod into;
mod istio;
mod mesh;
mod monitoring;
mod render;

use std::fs;

use weir_tests::{Value, tools};

fn read(path: &str) -> String {
    fs::read_to_string(tools::repository().join(path)).unwrap()
}

/// JSON is YAML too.
fn read_yaml(path: &str) -> Value {
    serde_saphyr::from_str(&read(path)).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// Runs `weir` in the repository, with none of the caller's `WEIR_*` variables.
async fn weir(words: &str) -> std::process::Output {
    let mut command = tokio::process::Command::from(tools::weir());
    command.args(words.split_whitespace()).current_dir(tools::repository());
    command.output().await.unwrap()
}
