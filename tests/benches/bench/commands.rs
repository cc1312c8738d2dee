//! Each command, on a usual job and on one ten times as large.

use std::fs;

use weir_tests::json;

use crate::{
    contestant::{Application, Proxy, Stores, filter},
    load::{Requests, Sender},
    machine::{self, Cores, Cost, cost_of, output_of},
    report::heading,
};

const COMMANDS: [&str; 27] = [
    "check rules.json",
    "explain rules.json /v1/telemetry -H x-device:d1",
    "render envoy rules.json",
    "render istio rules.json --module oci://registry.example.com/weir --namespace shop --selector app=shop",
    "device import devices.csv --dry-run",
    "device import devices.csv",
    "device list factory=plant-7",
    "device export",
    "device show d7",
    "device show c7 --client",
    "device set d7 line=assembly-3",
    "device delete d8",
    "top --once",
    "limit list",
    "limit show device device=d1000000007",
    "limit reset device device=d1000000007",
    "key list",
    "key list --state unknown",
    "key show KEY",
    "key forget KEY",
    "limit usage",
    "migrate",
    "bloom attach ids --file ids.txt --id integer",
    "bloom add ids 99999999",
    "bloom rebuild ids",
    "bloom status",
    "bloom detach ids",
];

pub async fn at_two_sizes() {
    let (usual, large) = (costs(1).await, costs(10).await);
    heading("Command | Usual ms | MB | Ten times ms | MB");
    // A command of a few milliseconds can end before its memory is read.
    let cells = |cost: &Cost| format!("{:.0} | {:.0}", cost.seconds * 1e3, cost.peak_bytes / 1e6);
    for ((words, usual), large) in COMMANDS.iter().zip(&usual).zip(&large) {
        println!("| `weir {words}` | {} | {} |", cells(usual), cells(large));
    }
}

/// The usual job has 50 rules, a second of traffic, and 100,000 each of devices, keys and ids.
async fn costs(scale: u32) -> Vec<Cost> {
    let (count, directory) = (100_000 * scale, tempfile::TempDir::new().unwrap());
    let write = |name: &str, text: String| fs::write(directory.path().join(name), text).unwrap();
    let device = |n: u32| format!("d{n},c{n},plant-{},p{}\n", n % 20, n % 100);
    let devices: String = (0..count).map(device).collect();
    write("devices.csv", format!("device,client,factory,product\n{devices}"));
    write("ids.txt", (0..count).map(|id| id.to_string() + "\n").collect());
    write("rules.json", Proxy::Rules(50 * scale as usize).filter().to_string());

    machine::run_on(Cores::Both);
    let (stores, application) = (Stores::with_postgres().await, Application::start().await);
    let service = stores.serve().await;
    output_of(&mut stores.weir("migrate")).await;
    let keys = format!(
        "insert into weir.claims (key, namespace, state, owner, fingerprint, deadline, expires, note) \
         select key, 'shop', 'done', substring(key for 16), key, now(), now() + '1 day', '' \
         from generate_series(1, {count}) n, decode(lpad(to_hex(n), 64, '0'), 'hex') key; \
         analyze weir.claims"
    );
    stores.postgres().run(&keys).await;
    let limit =
        json!({ "name": "device", "per": ["device"], "cell": { "rate": 1, "period": "1h" } });
    let envoy =
        application.envoy(&filter(json!({ "limits": [limit] })), service.address, |_| {}).await;
    Sender::new().send(Requests::NewDevices.over(128), envoy.client.address, scale).await;

    machine::run_on(Cores::Both);
    let mut costs = Vec::new();
    for words in COMMANDS {
        let words = words.replace("KEY", &format!("{:064x}", 7));
        costs.push(cost_of(stores.weir(&words).current_dir(&directory)).await);
    }
    costs
}
