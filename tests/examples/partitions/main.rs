//! `make partitions`: two proxies, two replicas and the stores, each on a host of its own, under
//! partitions and delay. The application's own record is the judge, as in `make chaos`.

mod network;

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    time::{Duration, Instant},
};

use network::{Host, Network};
use tokio::{net::TcpStream, time::sleep};
use weir_tests::{
    App, NAMESPACE, Postgres, Redis, Setup,
    traffic::{self, Kind, Pace, Tally, Traffic},
};

const TOKEN: &str = "a-token-that-only-this-run-uses";
const FAULT_DURATION: Duration = Duration::from_secs(4);

enum Fault<'h> {
    /// The first of each pair cannot send to the second.
    Cut(Vec<(&'h Host, &'h Host)>),
    /// What a host sends is late by up to so many milliseconds. It has a server at this address.
    Delay(&'h Host, usize, SocketAddr),
}

/// No packet passes between the two groups.
fn apart<'h>(these: &[&'h Host], those: &[&'h Host]) -> Fault<'h> {
    let pairs = these.iter().flat_map(|&this| those.iter().map(move |&that| (this, that)));
    Fault::Cut(pairs.flat_map(|(this, that)| [(this, that), (that, this)]).collect())
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let scale = std::env::args().nth(1).map_or(1.0, |it| it.parse().expect("expected a scale"));
    let duration = FAULT_DURATION.mul_f64(scale);
    let mut network = Network::new();
    let [proxy_a, proxy_b, replica_a, replica_b, redis_host, postgres_host] =
        &std::array::from_fn(|_| network.add_host());
    if !network.has_netem {
        println!("This kernel has no netem, so delay comes from bursts on a link of 8 Mbit/s.\n");
    }

    let setup = Setup::new(traffic::filter("1h"))
        .service(&[&format!("--token={NAMESPACE}={TOKEN}")])
        .envoy(|envoy| envoy.environment.push(("WEIR_TOKEN".into(), TOKEN.into())));
    let redis = redis_host.start(Redis::start_with(&["--protected-mode", "no"])).await;
    let postgres = postgres_host.start(start_postgres()).await;
    let mut replicas = Vec::new();
    for host in [replica_a, replica_b] {
        replicas.push(host.start(setup.start_service(&redis, Some(&postgres))).await);
    }
    let app = App::start().await;
    let first = proxy_a.start(setup.start_envoy_for(&app, &replicas)).await;
    let second = proxy_b.start(setup.start_envoy_for(&app, &replicas)).await;
    let stack = setup.assemble(first, replicas, redis, Some(postgres), app);
    let pace = Pace { buyers: 8, ..Pace::default() };
    let traffic = Traffic::start_through(&stack, &[&stack, &second.client], pace).await;

    let (proxies, replicas) = (&[proxy_a, proxy_b], &[replica_a, replica_b]);
    let faults = [
        ("None", Fault::Cut(Vec::new())),
        ("One replica is cut off from both proxies", apart(&[replica_a], proxies)),
        (
            "One replica's replies to the proxies are lost",
            Fault::Cut(proxies.map(|it| (replica_b, it)).into()),
        ),
        ("One proxy is cut off from both replicas", apart(&[proxy_a], replicas)),
        (
            "One replica is cut off from both stores",
            apart(&[replica_a], &[redis_host, postgres_host]),
        ),
        ("Redis is cut off", apart(&[redis_host], replicas)),
        ("Postgres is cut off", apart(&[postgres_host], replicas)),
        ("Redis is up to 100 ms late", Fault::Delay(redis_host, 100, stack.redis.address)),
        (
            "Postgres is up to 200 ms late",
            Fault::Delay(postgres_host, 200, stack.postgres().address),
        ),
        ("One replica is up to 600 ms late", Fault::Delay(replica_a, 600, stack.service.address)),
    ];
    println!(
        "| Fault | Limited requests that got 503 | Keyed requests that got 503 | Absent ids that passed | \
         All guards at work again after |\n|---|---|---|---|---|"
    );
    for (name, fault) in faults {
        let before = traffic.tally();
        let note = strike(&network, fault, duration).await;
        let (after, healed) = (traffic.tally(), Instant::now());
        traffic.until_healthy().await;
        let [readings, orders, absent] =
            [(Kind::Reading, "503"), (Kind::Order, "503"), (Kind::NoItem, "200")]
                .map(|(kind, outcome)| share(&before, &after, kind, outcome));
        let recovery = healed.elapsed().as_secs_f64();
        println!("| {name}{note} | {readings} | {orders} | {absent} | {recovery:.1} s |");
    }
    println!();
    // No process ended and no store lost anything, so nothing is allowed for.
    traffic.judge().await;
    println!("\nNo quota was exceeded, no key ran twice or stayed unknown, and no row was denied.");
}

async fn start_postgres() -> Postgres {
    let rules = tempfile::NamedTempFile::new().unwrap();
    fs::write(&rules, "host all all samenet trust").unwrap();
    fs::set_permissions(&rules, fs::Permissions::from_mode(0o644)).unwrap();
    Postgres::start_with(&["fsync=off", &format!("hba_file={}", rules.path().display())]).await
}

/// Returns once the fault is over, with a note on what was measured of it.
async fn strike(network: &Network, fault: Fault<'_>, duration: Duration) -> String {
    match fault {
        Fault::Cut(pairs) => {
            pairs.iter().for_each(|(from, to)| from.cut(to));
            sleep(duration).await;
            pairs.iter().for_each(|(from, to)| from.heal(to));
            String::new()
        }
        Fault::Delay(host, milliseconds, server) => {
            let slowest = network.delay(host, milliseconds, slowest_handshake(server, duration));
            format!(" (slowest handshake {} ms)", slowest.await.as_millis())
        }
    }
}

async fn slowest_handshake(server: SocketAddr, duration: Duration) -> Duration {
    let (end, mut slowest) = (Instant::now() + duration, Duration::ZERO);
    while Instant::now() < end {
        let began = Instant::now();
        TcpStream::connect(server).await.unwrap();
        slowest = slowest.max(began.elapsed());
        sleep(Duration::from_millis(170)).await;
    }
    slowest
}

fn share(before: &Tally, after: &Tally, kind: Kind, outcome: &str) -> String {
    let [some, all] = [outcome, ""].map(|it| after.starting(kind, it) - before.starting(kind, it));
    format!("{some} of {all}")
}
