//! Envoy with the filter, configured as `weir render envoy` writes it.
//!
//! The filter's own config arrives through xDS, as in Istio, so that a test can replace it.

use std::{fs, net::SocketAddr, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Client, Process, eventually, free_address, jwt, tools};

const WASM_TYPE: &str = "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm";

/// An Envoy configuration that a test may change before it starts.
pub struct Bootstrap {
    pub json: Value,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub workers: usize,
    pub environment: Vec<(String, String)>,
    /// Whether to run it under `envoy/with-drain`, which [`Envoy::process`] then is.
    pub with_drain: bool,
}

impl Bootstrap {
    pub fn render(filter: &Value, application: SocketAddr, service: SocketAddr) -> Self {
        Self::render_at(free_address(), filter, application, &[service], &[])
    }

    pub fn render_at(
        listen: SocketAddr,
        filter: &Value,
        application: SocketAddr,
        replicas: &[SocketAddr],
        further_flags: &[String],
    ) -> Self {
        let (admin, file) = (free_address(), tempfile::NamedTempFile::new().unwrap());
        fs::write(&file, filter.to_string()).unwrap();
        let mut command = tools::weir();
        command
            .args(["render", "envoy", "--json"])
            .arg(file.path())
            .arg("--module")
            .arg(tools::module());
        for (flag, address) in [("listen", listen), ("admin", admin), ("application", application)]
        {
            command.arg(format!("--{flag}={address}"));
        }
        command.args(replicas.iter().map(|address| format!("--service={address}")));
        // A `jwt` tag is not rendered without a filter to verify it. Tests add their own.
        let keys = tempfile::NamedTempFile::new().unwrap();
        fs::write(&keys, jwt::keys().to_string()).unwrap();
        command.args(["--issuer", jwt::ISSUER, "--jwks"]).arg(keys.path());
        let mut bootstrap = Self::from_output(command.args(further_flags), listen, admin);
        if let Some(filters) = bootstrap.manager().get_mut("http_filters") {
            filters.as_array_mut().unwrap().remove(0);
        }
        bootstrap
    }

    /// What a `weir render envoy --json` prints.
    pub fn from_output(render: &mut Command, listen: SocketAddr, admin: SocketAddr) -> Self {
        let output = render.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let json = serde_json::from_slice(&output.stdout).unwrap();
        Self { json, listen, admin, workers: 2, environment: Vec::new(), with_drain: false }
    }

    pub fn listeners(&mut self) -> &mut Vec<Value> {
        self.json["static_resources"]["listeners"].as_array_mut().unwrap()
    }

    pub fn clusters(&mut self) -> &mut Vec<Value> {
        self.json["static_resources"]["clusters"].as_array_mut().unwrap()
    }

    pub fn cluster(&mut self, name: &str) -> &mut Value {
        self.clusters().iter_mut().find(|cluster| cluster["name"] == name).unwrap()
    }

    /// The connection manager that clients reach.
    pub fn manager(&mut self) -> &mut Value {
        &mut self.listeners()[0]["filter_chains"][0]["filters"][0]["typed_config"]
    }

    pub fn filters(&mut self) -> &mut Vec<Value> {
        self.manager()["http_filters"].as_array_mut().unwrap()
    }

    /// The `config` of Weir's Wasm filter.
    pub fn plugin(&mut self) -> &mut Value {
        &mut self.filters().iter_mut().find(|filter| filter["name"] == "weir").unwrap()["typed_config"]
            ["config"]
    }

    /// Changes the routes of every listener alike. The application's route is the first, after any for
    /// `grpc_replay`, and gRPC's is the last.
    pub fn edit_routes(&mut self, edit: impl Fn(&mut Vec<Value>)) {
        for listener in self.listeners() {
            let routes =
                &mut listener["filter_chains"][0]["filters"][0]["typed_config"]["route_config"];
            edit(routes["virtual_hosts"][0]["routes"].as_array_mut().unwrap());
        }
    }

    /// Adds a copy of the application's cluster with other hosts.
    pub fn add_cluster(&mut self, name: &str, hosts: &[SocketAddr]) {
        let endpoint = |host: &SocketAddr| {
            let socket = json!({ "address": host.ip(), "port_value": host.port() });
            json!({ "endpoint": { "address": { "socket_address": socket } } })
        };
        let mut cluster = self.clusters()[0].clone();
        cluster["name"] = name.into();
        cluster["load_assignment"]["endpoints"][0]["lb_endpoints"] =
            hosts.iter().map(endpoint).collect();
        self.clusters().push(cluster);
    }

    pub fn verify_jwts(&mut self) {
        self.filters().insert(0, jwt::filter());
    }
}

/// One of Envoy's own HTTP filters, such as `cors.v3.Cors`.
pub fn http_filter(message: &str, mut fields: Value) -> Value {
    fields["@type"] = format!("type.googleapis.com/envoy.extensions.filters.http.{message}").into();
    let name = message.split('.').next().unwrap();
    json!({ "name": format!("envoy.filters.http.{name}"), "typed_config": fields })
}

pub struct Envoy {
    pub process: Process,
    pub client: Client,
    pub admin: Client,
    /// The Wasm filter as it was first delivered.
    filter: Option<Value>,
    directory: TempDir,
}

impl Envoy {
    pub async fn start(bootstrap: Bootstrap) -> Self {
        let envoy = Self::spawn(bootstrap);
        envoy.until_ready().await;
        envoy
    }

    pub fn spawn(mut bootstrap: Bootstrap) -> Self {
        let directory = TempDir::new().unwrap();
        let (config, xds) =
            (directory.path().join("envoy.json"), directory.path().join("filter.json"));
        let http_filters =
            bootstrap.manager().get_mut("http_filters").and_then(Value::as_array_mut);
        let filter = http_filters.into_iter().flatten().find(|it| it["name"] == "weir" && it["typed_config"].is_object()).map(|place| {
            let source = json!({ "config_source": { "path_config_source": { "path": xds } }, "type_urls": [WASM_TYPE] });
            std::mem::replace(place, json!({ "name": "weir", "config_discovery": source }))
        });
        filter.iter().for_each(|filter| publish(&xds, filter.clone()));
        bootstrap.json["node"] = json!({ "id": "test", "cluster": "test" });
        fs::write(&config, bootstrap.json.to_string()).unwrap();

        let mut command = Command::new(tools::tool("envoy"));
        if bootstrap.with_drain {
            command = Command::new(tools::repository().join("envoy/with-drain"));
            command.arg(bootstrap.admin.to_string()).arg(tools::tool("envoy"));
        }
        command.arg("-c").arg(config).args(["--disable-hot-restart", "--log-level", "warn"]);
        command.args([
            "--file-flush-interval-msec",
            "50",
            "--concurrency",
            &bootstrap.workers.to_string(),
        ]);
        command.envs(bootstrap.environment);
        let process = Process::spawn("envoy", command, directory.path().join("log"));
        let (client, admin) = (Client::new(bootstrap.listen), Client::new(bootstrap.admin));
        Self { process, client, admin, filter, directory }
    }

    pub async fn restart(&self) {
        self.process.restart();
        self.until_ready().await;
    }

    async fn until_ready(&self) {
        let is_live =
            async || self.admin.get("/ready").try_send().await.is_ok_and(|r| r.status == 200);
        self.process.until_ready(is_live).await;
    }

    /// Delivers new filter JSON, and says whether Envoy took it.
    pub async fn reload(&self, json: &Value) -> bool {
        let count =
            async |what: &str| self.stat(&format!("^extension_config_discovery.*\\.{what}$")).await;
        let (taken, refused) = (count("update_success").await, count("update_rejected").await);
        let mut filter = self.filter.clone().expect("this Envoy has no Weir filter");
        filter["typed_config"]["config"]["configuration"]["value"] = json.to_string().into();
        publish(&self.directory.path().join("filter.json"), filter);
        let total = async || count("update_success").await + count("update_rejected").await;
        eventually("Envoy reads the new config", async || total().await > taken + refused).await;
        // The workers take it up a moment after the main thread.
        crate::sleep_ms(100).await;
        count("update_success").await > taken
    }

    /// The sum of the counters whose names match a regular expression.
    pub async fn stat(&self, pattern: &str) -> u64 {
        let escaped: String = pattern.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let page = self.admin.get(&format!("/stats?filter={escaped}")).await.text();
        crate::sum_of_samples(&page, "") as u64
    }

    /// One of the filter's counters, such as `limit__device__refused`.
    pub async fn counter(&self, name: &str) -> u64 {
        self.stat(&format!("^wasmcustom\\.weir_{name}$")).await
    }

    /// Waits for a counter to reach a value, which it must not pass.
    pub async fn counts(&self, name: &str, expected: u64) {
        eventually(&format!("{name} is {expected}"), async || self.counter(name).await >= expected)
            .await;
        crate::sleep_ms(30).await;
        assert_eq!(self.counter(name).await, expected, "{name}");
    }
}

impl Drop for Envoy {
    fn drop(&mut self) {
        let trapped = self.process.log().contains("panicked at");
        assert!(
            !trapped || std::thread::panicking(),
            "the filter panicked:\n{}",
            self.process.log()
        );
    }
}

/// Envoy notices only a file that is moved into place.
fn publish(path: &Path, mut filter: Value) {
    filter["@type"] = "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig".into();
    let draft = path.with_extension("draft");
    fs::write(&draft, json!({ "resources": [filter] }).to_string()).unwrap();
    fs::rename(draft, path).unwrap();
}
