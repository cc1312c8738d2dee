//! Weir between clients and applications that others wrote, pinned in `tests/requirements.txt`.

mod fastapi;
mod paho;
mod refusals;
mod stripe;

use std::process::Command;

use tempfile::TempDir;
use weir_tests::{Client, Process, Response, Setup, Stack, TIMEOUT, Value, free_address, tools};

fn python(script: &str) -> Command {
    tools::python(&["tests/e2e/programs/", script].concat())
}

/// Runs a client script to its end, and returns the JSON that it printed.
async fn run_client(command: Command) -> Value {
    let output = tokio::time::timeout(2 * TIMEOUT, tools::output_of(command)).await;
    serde_json::from_str(&output.expect("the client hangs")).unwrap()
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
