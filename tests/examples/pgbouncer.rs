//! The suite behind PgBouncer in transaction mode: `make test-pgbouncer`.

use std::{fs, os::unix::fs::PermissionsExt};

use tempfile::TempDir;
use tokio::net::TcpStream;
use weir_tests::{
    Postgres, Process, Redis, free_address, suite,
    tools::tool,
    traffic::{Kind, Traffic},
    unprivileged,
};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (postgres, address) = (Postgres::start().await, free_address());
    let directory = TempDir::new().unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    // So few connections, taken in turn, that nothing left in a session could be found again.
    let config = format!(
        "[databases]
postgres = host={ip} port={} user=postgres
[pgbouncer]
listen_addr = {ip}
listen_port = {}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
server_reset_query = discard all
server_reset_query_always = 1
",
        postgres.address.port(),
        address.port(),
        ip = address.ip(),
    );
    let file = directory.path().join("pgbouncer.ini");
    fs::write(&file, config).unwrap();
    let mut command = unprivileged(&tool("pgbouncer"));
    command.arg(file);
    let pgbouncer = Process::spawn("pgbouncer", command, directory.path().join("log"));
    pgbouncer.until_ready(async || TcpStream::connect(address).await.is_ok()).await;

    let url = format!("postgres://postgres@{address}/postgres");
    let setup = suite::setup().variable("WEIR_POSTGRES", url);
    let stack = setup.start_on(Redis::start().await, Some(postgres)).await;
    let traffic = Traffic::start(&stack).await;
    suite::run(&stack, "first").await;
    let log = stack.postgres().process.log();
    assert!(!log.contains("ERROR"), "{log}");

    pgbouncer.kill();
    traffic.sees(&[(Kind::Order, "503 unavailable")]).await;
    pgbouncer.restart();
    traffic.until_healthy().await;
    suite::run(&stack, "second").await;
    traffic.judge().await;
}
