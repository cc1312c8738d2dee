//! The requests that are sent, and the programs that send them.

use std::{fs, net::SocketAddr};

use tokio::process::Command;
use weir_tests::{Value, json, jwt, tools};

use crate::{documents, machine};

/// Above every real id. All numbers have as many digits, so a body's length is fixed.
const FIRST_NUMBER: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Requests {
    /// From this many devices in turn, of 100 products and 10 tenants.
    Devices(u32),
    NewDevices,
    /// With one tenant's JWT.
    Signed,
    /// Each names a new device in its JSON.
    Readings,
    /// Each with a new key, and this many kilobytes of JSON.
    Orders(usize),
    NestedOrders,
    /// The same 1,000 orders again and again.
    Retries,
    GrpcOrders,
    /// For this many real ids in turn.
    Items(u32),
    AbsentItems,
    /// For the service's own API, so many in each request.
    MessageClaims(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub requests: Requests,
    pub connections: u32,
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// One Envoy worker on a core of its own, and loopback.
    Usual,
    /// A millisecond more to the service and back, and as much from there to Redis.
    Distant,
    /// Two workers, which share both cores with all else.
    TwoWorkers,
}

impl Load {
    pub const fn with(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }
}

impl Requests {
    pub const fn over(self, connections: u32) -> Load {
        Load { requests: self, connections, layout: Layout::Usual }
    }

    /// As `load.lua` reads it. wrk speaks no HTTP/2, so gRPC has none.
    fn template(self) -> Option<String> {
        let usual = "HTTP/1.1\r\nhost: shop\r\nuser-agent: bench/1.0\r\naccept: */*\r\n";
        let get = |path: &str, headers: &str| format!("GET {path} {usual}{headers}\r\n");
        let post = |path: &str, headers: &str, body: &str| {
            let length = body.replace("<n>", &FIRST_NUMBER.to_string()).len();
            let content = format!("content-type: application/json\r\ncontent-length: {length}");
            format!("POST {path} {usual}{headers}{content}\r\n\r\n{body}")
        };
        let report = |device: &str| {
            let tags = format!("x-device: d{device}\r\nx-product: p<n100>\r\nx-tenant: t<n10>\r\n");
            get("/v1/telemetry", &tags)
        };
        let order = |key: &str, body: String| {
            post("/orders", &format!("x-user: ada\r\nidempotency-key: order-{key}\r\n"), &body)
        };
        Some(match self {
            Self::Devices(count) => report(&format!("<n{count}>")),
            Self::NewDevices => report("<n>"),
            Self::Signed => {
                let token = jwt::token(json!({ "sub": "ada", "tenant": "acme" }));
                get("/v1/telemetry", &format!("authorization: Bearer {token}\r\n"))
            }
            Self::Readings => post("/v1/telemetry", "", r#"{"celsius":21.5,"device":"d<n>"}"#),
            Self::Orders(kilobytes) => order("<n>", documents::order(kilobytes)),
            Self::NestedOrders => order("<n>", documents::nested()),
            Self::Retries => order("<n1000>", documents::order(1)),
            Self::GrpcOrders => return None,
            Self::Items(count) => get(&format!("/items/<n{count}>"), ""),
            Self::AbsentItems => get("/items/<n>", ""),
            Self::MessageClaims(count) => {
                let claim = |place| {
                    format!(r#"{{"consumer":"mail","id":"<n>-{place}","payload":{{"total":30}}}}"#)
                };
                let claims = Vec::from_iter((0..count).map(claim)).join(",");
                match count {
                    1 => post("/v1/namespaces/shop/messages/claim", "", &claims),
                    _ => post(
                        "/v1/namespaces/shop/messages/claim-batch",
                        "",
                        &format!(r#"{{"claims":[{claims}]}}"#),
                    ),
                }
            }
        })
    }
}

/// What one run of a load saw. Latencies are in microseconds.
#[derive(Clone, Copy)]
pub struct Sample {
    pub requests: f64,
    pub refused: f64,
    pub per_second: f64,
    pub p50: f64,
    pub p99: f64,
}

/// Runs loads, and gives no two of their requests the same number.
pub struct Sender {
    next: u64,
}

impl Sender {
    pub fn new() -> Self {
        Self { next: FIRST_NUMBER }
    }

    pub async fn send(&mut self, load: Load, to: SocketAddr, seconds: u32) -> Sample {
        let Some(template) = load.requests.template() else {
            return self.native(&["grpc", &to.to_string()], load.connections, seconds).await;
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, template).unwrap();
        let mut wrk = Command::new(tools::tool("wrk"));
        wrk.args(["--threads=1", "--timeout=10s", &format!("--duration={seconds}s")]);
        wrk.arg(format!("--connections={}", load.connections));
        wrk.arg("--script").arg(tools::repository().join("tests/benches/bench/load.lua"));
        wrk.arg(format!("http://{to}")).arg("--").arg(file.path());
        self.run(&mut wrk).await
    }

    /// One of the loads of `weir-bench-native`.
    pub async fn native(&mut self, arguments: &[&str], callers: u32, seconds: u32) -> Sample {
        let mut command = Command::new(machine::native_program());
        self.run(command.args(arguments).arg(callers.to_string()).arg(seconds.to_string())).await
    }

    async fn run(&mut self, command: &mut Command) -> Sample {
        let output = machine::output_of(command.arg(self.next.to_string())).await;
        let summary: Value = serde_json::from_str(output.lines().last().unwrap()).unwrap();
        let field = |name: &str| summary[name].as_f64().unwrap();
        assert_eq!(field("broken"), 0.0, "connections failed:\n{output}");
        self.next = field("next") as u64;
        Sample {
            requests: field("requests"),
            refused: field("refused"),
            per_second: field("requests") / field("micros") * 1e6,
            p50: field("p50"),
            p99: field("p99"),
        }
    }
}
