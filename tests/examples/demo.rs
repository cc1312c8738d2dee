//! `make run`: Envoy with the filter, the service, both stores, a broker and the demo shop, on loopback.

use std::{fs, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use weir_tests::{
    Bootstrap, Envoy, Postgres, Redis, Service, eventually, free_address, mqtt::Mosquitto, shop,
    tools,
};

#[tokio::main]
async fn main() -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Dropping the demo, at whatever stage, stops all that it has started.
    tokio::select! {
        failed = demo() => failed,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

async fn demo() -> Result<()> {
    let port = std::env::var("PORT").map_or(Ok(8080), |port| port.parse()).context("PORT")?;
    let listen = SocketAddr::from(([127, 0, 0, 1], port));
    std::net::TcpListener::bind(listen).with_context(|| format!("{listen} is taken; set PORT"))?;

    let (redis, postgres, shop_address) =
        (Redis::start().await, Postgres::start().await, free_address());
    let shop =
        tokio::spawn(shop::open(TcpListener::bind(shop_address).await?, &postgres.url()).await?);
    let stores = [format!("--redis={}", redis.url()), format!("--postgres={}", postgres.url())];
    let attach = "bloom attach items --namespace shop --table items --column id".split(' ');
    let attached = tools::weir().args(attach).args(&stores).output()?;
    ensure!(attached.status.success(), "{}", String::from_utf8_lossy(&attached.stderr));
    let service = Service::start(&stores).await;

    let filter = serde_json::from_slice(&fs::read(tools::repository().join("envoy/weir.json"))?)?;
    let (broker, usual) = (Mosquitto::start().await, SocketAddr::from(([127, 0, 0, 1], 1883)));
    let bind = std::net::TcpListener::bind;
    let devices = bind(usual).or_else(|_| bind(SocketAddr::new(usual.ip(), 0)))?.local_addr()?;
    let folder = tools::repository().join("target/demo");
    let flags = [
        format!("--ecds={}", folder.display()),
        format!("--mqtt={}", tools::repository().join("envoy/mqtt.json").display()),
        format!("--mqtt-listen={devices}"),
        format!("--broker={}", broker.address),
    ];
    let bootstrap = Bootstrap::render_at(listen, &filter, shop_address, &[service.address], &flags);
    fs::write(folder.join("envoy.json"), format!("{:#}", bootstrap.json))?;
    let envoy = Envoy::start(bootstrap).await;
    let refused = async || envoy.client.get("/items/0").await.outcome() == "404 not_found";
    eventually("the bloom is ready", refused).await;

    let readme = fs::read_to_string(tools::repository().join("README.md"))?;
    println!("Weir is running on http://{listen}, and for MQTT on {devices}. Try:");
    for program in ["curl ", "mosquitto_pub "] {
        let lines = readme
            .split("```sh")
            .skip(1)
            .filter_map(|rest| rest.split("```").next())
            .find(|it| it.contains(program));
        let lines =
            lines.context("README.md lacks an example")?.replace(":8080", &format!(":{port}"));
        println!("{}", lines.replace("-p 1883", &format!("-p {}", devices.port())));
    }
    println!("Envoy's admin is on http://{}. For the `weir` commands:\n", envoy.admin.address);
    println!("export PATH={}:$PATH", tools::repository().join("target/debug").display());
    println!(
        "export WEIR_NAMESPACE=shop WEIR_REDIS={} WEIR_POSTGRES={}\n",
        redis.url(),
        postgres.url()
    );
    println!(
        "After a change to envoy/weir.json: weir apply envoy/weir.json --to target/demo/envoy.json"
    );
    println!("Ctrl-C stops everything.");
    shop.await?
}
