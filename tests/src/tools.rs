//! Finds the programs under test, and the pinned tools.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

/// The file that `variable` names, or else the one at `usual` in the repository.
fn find(variable: &str, usual: &str) -> PathBuf {
    let path = repository().join(env::var_os(variable).unwrap_or(usual.into()));
    assert!(path.exists(), "{} is missing; run `make build`, or set {variable}", path.display());
    path
}

/// With no variables, because a developer's `WEIR_POSTGRES` may name a real database.
pub fn weir() -> Command {
    let mut command = Command::new(find("WEIR_TEST_BINARY", "dist/weir"));
    command.env_clear();
    command
}

pub fn module() -> PathBuf {
    find("WEIR_TEST_MODULE", "dist/weir.wasm")
}

/// A pinned tool. A variable such as `WEIR_TEST_ENVOY` or `WEIR_TEST_REDIS_SERVER` picks another.
pub fn tool(name: &str) -> PathBuf {
    find(
        &format!("WEIR_TEST_{}", name.to_uppercase().replace('-', "_")),
        &format!(".tools/bin/{name}"),
    )
}

/// A script of the repository's. With no variables, because a developer's may name a proxy or hold a
/// real API key.
pub fn python(script: &str) -> Command {
    let interpreter = repository().join(".tools/python/bin/python");
    assert!(interpreter.exists(), "{} is missing; run `make test`", interpreter.display());
    let mut command = Command::new(interpreter);
    command.env_clear().arg("-B").arg(repository().join(script));
    command
}

/// What `make` has built, such as `debug/examples/consumer`.
pub fn built(name: &str) -> PathBuf {
    let path = repository().join("target").join(name);
    assert!(path.exists(), "{} is missing; run this through `make`", path.display());
    path
}

/// Runs a program that must succeed, and gives what it printed.
pub async fn output_of(command: Command) -> String {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
    String::from_utf8(output.stdout).unwrap()
}
