//! Weir between clients and applications that others wrote, pinned in `tests/requirements.txt`.

mod fastapi;
mod paho;
mod refusals;
mod stripe;

use std::process::Command;

use tempfile::TempDir;
use weir_tests::{Client, Process, Response, Setup, Stack, TIMEOUT, Value, free_address, tools};

/// With no variables, because a developer's may name a proxy or hold a real API key.
fn python(script: &str) -> Command {
    let interpreter = tools::repository().join(".tools/python/bin/python");
    assert!(interpreter.exists(), "{} is missing; run `make test`", interpreter.display());
    let mut command = Command::new(interpreter);
    command.env_clear().arg(tools::repository().join("tests/e2e/programs").join(script));
    command
}

/// Runs a client script to its end, and returns the JSON that it printed.
async fn run_client(command: Command) -> Value {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output();
    let output =
        tokio::time::timeout(2 * TIMEOUT, output).await.expect("the client hangs").unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The answer that a client script printed. The client has already decoded its body.
fn response(printed: &Value) -> Response {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let headers = printed["headers"].as_object().unwrap().iter();
    Response {
        status: printed["status"].as_u64().unwrap().try_into().unwrap(),
        headers: headers
            .map(|(name, value)| (name.parse().unwrap(), text(value).parse().unwrap()))
            .collect(),
        body: text(&printed["body"]).into(),
    }
}

/// A Python server, which takes the place of the harness's own application.
struct Application {
    process: Process,
    /// Calls it without Envoy.
    direct: Client,
    _directory: TempDir,
}

impl Application {
    async fn start(script: &str) -> Self {
        let (address, directory) = (free_address(), TempDir::new().unwrap());
        let mut command = python(script);
        command.args([address.ip().to_string(), address.port().to_string()]);
        let process = Process::spawn(script, command, directory.path().join("log"));
        let direct = Client::new(address);
        process.until_ready(async || direct.get("/").try_send().await.is_ok()).await;
        Self { process, direct, _directory: directory }
    }

    async fn behind(&self, setup: Setup) -> Stack {
        setup.before(self.direct.address).start().await
    }
}
