//! `make test-upgrade`: stores data with the last release, and takes the changelog's steps.
//!
//! Its arguments are that release's program and its module.

use std::{fs, path::PathBuf, process::Command};

use weir_tests::{
    App, Bootstrap, Client, Envoy, Postgres, Redis, Service, Value, eventually, free_address, json,
    tools,
};

fn filter() -> Value {
    json!({
        "namespace": "shop",
        "service": { "cluster": "weir", "timeout": "10s" },
        "tags": { "user": { "header": "x-user" }, "line": { "registry": "line", "forward": "x-line" } },
        "registry": { "client": "user" },
        "limits": [
            { "name": "window", "match": { "path": "/window" }, "per": ["user"], "window": { "max": 5, "period": "1h" } },
            { "name": "cell", "match": { "path": "/cell" }, "per": ["user"], "cell": { "rate": 5, "period": "24h" } },
        ],
        "idempotency": [
            { "name": "orders", "match": { "path": "/orders" }, "caller": ["user"] },
            { "name": "events", "match": { "path": "/events" }, "caller": ["user"], "store": "redis" },
        ],
        "lookups": [{ "name": "items", "match": { "path": "/items/{id}" }, "id": "integer", "bloom": "items" }],
    })
}

/// How many of so many requests are admitted under each kind of limit.
async fn admitted(client: &Client, user: &str, count: usize) -> [usize; 2] {
    let mut admitted = [0; 2];
    for (path, admitted) in ["/window", "/cell"].into_iter().zip(&mut admitted) {
        for _ in 0..count {
            *admitted += usize::from(client.get(path).header("x-user", user).await.status == 200);
        }
    }
    admitted
}

async fn send_keyed(client: &Client, key: &str) -> Vec<(String, String)> {
    let mut answers = Vec::new();
    for path in ["/orders", "/events"] {
        let call = || {
            client
                .post(path)
                .header("x-user", "ann")
                .key(&[key, path].concat())
                .json(r#"{"item":7}"#)
        };
        let answer = call().await;
        eventually("the answer is stored", async || call().await.is_replay()).await;
        answers.push((answer.outcome(), answer.text()));
    }
    answers
}

async fn assert_replayed(client: &Client, key: &str, first: &[(String, String)]) {
    let replays = first.iter().map(|(_, body)| ("201 replayed".to_owned(), body.clone()));
    assert_eq!(send_keyed(client, key).await, Vec::from_iter(replays));
}

async fn assert_bloom_works(client: &Client, real_id: u32) {
    eventually("the bloom refuses", async || {
        client.get("/items/0").await.outcome() == "404 not_found"
    })
    .await;
    assert_eq!(client.get(&format!("/items/{real_id}")).await.status, 200);
}

#[tokio::main]
async fn main() {
    let [old_program, old_module] = [1, 2].map(|place| {
        fs::canonicalize(PathBuf::from(std::env::args().nth(place).unwrap())).unwrap()
    });
    let (redis, postgres, app) =
        (Redis::start().await, Postgres::start().await, App::start().await);
    let on_stores = |mut command: Command, words: &str| {
        command.args(words.split(' ')).env("WEIR_NAMESPACE", "shop");
        command.env("WEIR_REDIS", redis.url()).env("WEIR_POSTGRES", postgres.url());
        command
    };
    let old = |words: &str| on_stores(Command::new(&old_program), words);
    let new = |words: &str| on_stores(tools::weir(), words);
    let run =
        |mut command: Command| assert!(command.output().unwrap().status.success(), "{command:?}");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, filter().to_string()).unwrap();
    let old_envoy = async |service: &Service| {
        let (listen, admin) = (free_address(), free_address());
        let flags = format!(
            "--listen {listen} --admin {admin} --application {} --service {}",
            app.address, service.address
        );
        let mut render = old(&format!("render envoy --json {flags}"));
        Envoy::start(Bootstrap::from_output(
            render.arg(file.path()).arg("--module").arg(&old_module),
            listen,
            admin,
        ))
        .await
    };

    postgres.run("create table items (id bigint primary key); insert into items values (1)").await;
    run(old("bloom attach items --table items"));
    run(old("device set d1 line=assembly --bind ann"));
    let old_service = Service::start_command(old("serve")).await;
    let before = old_envoy(&old_service).await;
    assert_eq!(admitted(&before.client, "ann", 3).await, [3, 3]);
    eventually("the limit is known", async || {
        old("limit set window user=vip --max 7").output().unwrap().status.success()
    })
    .await;
    let first = send_keyed(&before.client, "before").await;
    assert_bloom_works(&before.client, 1).await;

    println!("Both releases, side by side");
    let service = Service::start_command(new("serve")).await;
    run(new("migrate"));
    run(new("bloom attach items --table items"));
    let after = Envoy::start(Bootstrap::render(&filter(), app.address, service.address)).await;
    assert_eq!(admitted(&after.client, "ann", 1).await, [1, 1]);
    assert_eq!(admitted(&before.client, "ann", 3).await, [1, 1]);
    assert_replayed(&after.client, "before", &first).await;
    let (by_old, by_new) =
        (send_keyed(&before.client, "old").await, send_keyed(&after.client, "new").await);
    assert_replayed(&before.client, "new", &by_new).await;
    postgres.run("insert into items values (2)").await;
    assert_bloom_works(&before.client, 2).await;

    println!("The new release alone");
    drop((before, old_service));
    assert_eq!(admitted(&after.client, "ann", 3).await, [0, 0]);
    assert_eq!(admitted(&after.client, "vip", 9).await, [7, 5]);
    assert_replayed(&after.client, "old", &by_old).await;
    assert_bloom_works(&after.client, 2).await;
    after.client.get("/").header("x-user", "ann").await;
    assert_eq!(app.received().pop().unwrap().header("x-line"), Some("assembly"));

    println!("An old filter that reaches the new service");
    let stray = old_envoy(&service).await;
    assert_replayed(&stray.client, "new", &by_new).await;
    assert_eq!(admitted(&stray.client, "ann", 9).await, [5, 5], "it falls back to its own counts");
    assert_eq!(
        app.received().iter().filter(|it| it.method == "POST").count(),
        6,
        "a key ran twice"
    );
    println!("All stored data opened, no quota was refilled, and no key ran twice.");
}
