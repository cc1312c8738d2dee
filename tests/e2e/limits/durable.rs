//! With Postgres, the registry and overrides outlive Redis's data.

use std::cell::Cell;

use weir_core::tags::registry::Find;
use weir_native::{
    DurableStore,
    registry::{Change, Registry},
};
use weir_tests::{Postgres, Redis, Service, Setup, Stack, Value, eventually, json, tools};

use super::{from, window};

const DEVICES: &str = "weir:{shop.registry}:devices";
const CLIENTS: &str = "weir:{shop.registry}:clients";

/// The stores, with no proxy. Replicas are started when a test wants them.
struct Stores {
    redis: Redis,
    postgres: Postgres,
}

impl Stores {
    async fn start() -> Self {
        Self { redis: Redis::start().await, postgres: Postgres::start().await }
    }

    async fn replica(&self) -> Service {
        let (redis, postgres) = (self.redis.url(), self.postgres.url());
        Service::start(&["--redis", &redis, "--postgres", &postgres, "--events", "shop"]).await
    }

    fn redis_only(&self) -> Registry {
        Registry::new(self.redis.client(), "shop".parse().unwrap())
    }

    fn durable(&self) -> Registry {
        self.redis_only().with_store(Some(DurableStore::new(self.postgres.client())))
    }

    /// Writes a device as release 0.1.0 does, with no journal.
    async fn write_as_released(&self, device: &str, tags: Value, client: &str) {
        let record = json!({ "tags": tags, "clients": { client: false } }).to_string();
        self.redis.run::<()>(&["HSET", CLIENTS, client, device]).await;
        self.redis.run::<()>(&["HSET", DEVICES, device, &record]).await;
    }

    async fn until_saved(&self, condition: &str, count: i64) {
        let sql = format!("select count(*) from weir.records where {condition}");
        let client = self.postgres.connect().await;
        eventually(&format!("Postgres has {count} with {condition}"), async || {
            client.query_one(&sql, &[]).await.is_ok_and(|row| row.get::<_, i64>(0) == count)
        })
        .await;
    }

    async fn until_redis_has(&self, client: &str, tags: Value) {
        let registry = self.redis_only();
        eventually(&format!("{client} has {tags}"), async || {
            tags_of(&registry, client).await.is_ok_and(|found| found == tags)
        })
        .await;
    }
}

/// Null for an unknown client.
async fn tags_of(registry: &Registry, client: &str) -> weir_native::Result<Value> {
    let found = registry.find(&[Find::Client(client.to_owned())]).await?.remove(0);
    Ok(json!(found.map(|entry| entry.device.tags)))
}

/// The device `dN`, with the client `cN`.
fn device(number: usize, line: &str) -> Change {
    let mut change = Change::to(&format!("d{number}")).unwrap();
    change.set("line", line).unwrap();
    change.bind(&format!("c{number}")).unwrap();
    change
}

fn deletion(number: usize) -> Change {
    Change::to(&format!("d{number}")).unwrap().delete()
}

/// `weir` with only `--redis`.
async fn without_postgres(redis: &Redis, words: &str) -> Value {
    let mut command = tools::weir();
    command.args(words.split(' ')).args(["--json", "--redis", &redis.url()]);
    command.env("WEIR_NAMESPACE", "shop");
    let output = tokio::process::Command::from(command).output().await.unwrap();
    assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Sends traffic until commands know the limit.
pub async fn show_the_limit(stack: &Stack) {
    eventually("the limit is listed", async || {
        from(stack, "anyone").await;
        stack.weir("limit list").await["limits"] != json!([])
    })
    .await;
}

/// Waits until Redis itself judges this device by a quota of this size.
pub async fn until_quota_is(stack: &Stack, device: &str, size: u32) {
    eventually(&format!("{device} has a quota of {size}"), async || {
        let answer = from(stack, device).await;
        answer.header("ratelimit-policy").is_some_and(|given| given.contains(&format!("q={size};")))
    })
    .await;
}

#[tokio::test]
async fn devices_come_back_however_they_were_entered() {
    let stack = Setup::new(json!({})).postgres().service(&["--events=shop"]).start().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "device,client,line\nimported,c2,b\n").unwrap();
    let event = "XADD weir:{shop.registry}:events * type online device seen client c4";
    stack.redis.run::<()>(&Vec::from_iter(event.split(' '))).await;
    eventually("the event is consumed", async || {
        stack.redis.run::<u64>(&["XLEN", "weir:{shop.registry}:events"]).await == 0
    })
    .await;
    stack.weir("device set typed line=a --bind c1").await;
    stack.weir(&format!("device import {}", file.path().display())).await;
    let patch = stack.service.client.call("PATCH", "/v1/namespaces/shop/devices/patched");
    assert_eq!(patch.json(json!({ "bind": ["c3"] })).await.status, 204);

    stack.redis.run::<()>(&["FLUSHALL"]).await;
    stack.service.process.logs("restored Redis from Postgres").await;
    for (client, id) in [("c1", "typed"), ("c2", "imported"), ("c3", "patched"), ("c4", "seen")] {
        let shown = without_postgres(&stack.redis, &format!("device show {client} --client")).await;
        assert_eq!((&shown["id"], &shown["online"]), (&json!(id), &json!(id == "seen")));
    }
}

#[tokio::test]
async fn an_old_snapshot_brings_back_nothing_that_was_removed() {
    let stores = Stores::start().await;
    let registry = stores.durable();
    registry.apply((1..=3).map(|number| device(number, "old"))).await.unwrap();
    // So the snapshot also holds a journal entry that is saved, and then undone.
    stores.redis_only().apply([device(4, "old")]).await.unwrap();
    stores.redis.run::<()>(&["SAVE"]).await;
    let mut takes_c3 = device(5, "new");
    takes_c3.bind("c3").unwrap();
    registry.apply([deletion(1), device(2, "new"), deletion(4), takes_c3]).await.unwrap();
    stores.redis.restart().await;
    stores.until_redis_has("c1", json!({ "line": "old" })).await;

    let new = json!({ "line": "new" });
    let expected = [&Value::Null, &new, &new, &Value::Null, &new];
    let check = async |registry: Registry| {
        for (index, tags) in expected.into_iter().enumerate() {
            assert_eq!(&tags_of(&registry, &format!("c{}", index + 1)).await.unwrap(), tags);
        }
    };
    // Before the restore, Postgres answers.
    check(stores.durable()).await;
    stores.replica().await.process.logs("restored Redis from Postgres").await;
    check(stores.redis_only()).await;
}

#[tokio::test]
async fn changes_made_to_an_emptied_redis_alone_are_laid_over_what_postgres_kept() {
    let stores = Stores::start().await;
    stores.durable().apply((1..=5).map(|number| device(number, "a"))).await.unwrap();
    stores.redis.restart().await;
    for words in ["set d1 floor=2", "set d2 --unset line", "delete d3", "set d9 floor=9 --bind c4"]
    {
        without_postgres(&stores.redis, &format!("device {words}")).await;
    }
    stores.write_as_released("d5", json!({ "floor": "5" }), "c55").await;

    let _replica = stores.replica().await;
    stores.until_saved("value like '%floor%'", 3).await;
    stores.redis.run::<()>(&["FLUSHALL"]).await;
    stores.until_redis_has("c1", json!({ "line": "a", "floor": "2" })).await;
    stores.until_redis_has("c2", json!({})).await;
    stores.until_redis_has("c3", Value::Null).await;
    stores.until_redis_has("c4", json!({ "floor": "9" })).await;
    for client in ["c5", "c55"] {
        stores.until_redis_has(client, json!({ "line": "a", "floor": "5" })).await;
    }
}

#[tokio::test]
async fn what_the_release_stores_is_carried_over_and_its_old_snapshot_undoes_nothing() {
    let stores = Stores::start().await;
    for number in 1..=3 {
        let (device, client) = (format!("d{number}"), format!("c{number}"));
        stores.write_as_released(&device, json!({ "line": "a" }), &client).await;
    }
    stores.redis.run::<()>(&["SAVE"]).await;
    // No traffic, and no `--events`, tells this replica of the namespace.
    let urls = ["--redis", &stores.redis.url(), "--postgres", &stores.postgres.url()];
    let _replica = Service::start(&urls).await;
    stores.until_saved("value is not null", 3).await;

    stores.write_as_released("d1", json!({ "line": "later" }), "c1").await;
    stores.redis.run::<()>(&["HDEL", DEVICES, "d2"]).await;
    stores.until_saved("value is null or value like '%later%'", 2).await;

    stores.redis.restart().await;
    stores.until_redis_has("c1", json!({ "line": "later" })).await;
    stores.until_redis_has("c2", Value::Null).await;
    stores.until_redis_has("c3", json!({ "line": "a" })).await;
}

#[tokio::test]
async fn a_lost_hash_is_restored_and_an_older_postgres_overwrites_nothing() {
    let stores = Stores::start().await;
    stores.durable().apply([device(1, "a")]).await.unwrap();
    let backup = "create table r as table weir.records; create table c as table weir.collections";
    stores.postgres.run(backup).await;
    stores.durable().apply([device(1, "b")]).await.unwrap();
    let from_backup = "truncate weir.records, weir.collections; \
                       insert into weir.records table r; insert into weir.collections table c";
    stores.postgres.run(from_backup).await;

    let _replica = stores.replica().await;
    stores.until_saved(r#"value like '%"b"%'"#, 1).await;
    for hash in [DEVICES, CLIENTS] {
        stores.redis.run::<()>(&["DEL", hash]).await;
        stores.until_redis_has("c1", json!({ "line": "b" })).await;
    }
}

#[tokio::test]
async fn a_command_given_the_wrong_database_empties_no_registry() {
    let stores = Stores::start().await;
    stores.durable().apply([device(1, "a")]).await.unwrap();
    stores.redis.run::<()>(&["FLUSHALL"]).await;
    stores.postgres.run("create database other").await;
    let other =
        DurableStore::new(weir_native::Postgres::new(&stores.postgres.url_of("other")).unwrap());
    stores.redis_only().with_store(Some(other)).apply([device(2, "b")]).await.unwrap();

    let _replica = stores.replica().await;
    stores.until_redis_has("c1", json!({ "line": "a" })).await;
    stores.until_saved("value is not null", 2).await;
}

#[tokio::test]
async fn no_device_is_unknown_and_no_change_is_lost_while_redis_is_emptied_again_and_again() {
    const FLEET: usize = 3000;
    let stores = Stores::start().await;
    let replicas = [stores.replica().await, stores.replica().await];
    let registry = stores.durable();
    registry.apply((0..FLEET).map(|number| device(number, "a"))).await.unwrap();

    let is_over = Cell::new(false);
    let empty = async {
        for _ in 0..4 {
            stores.redis.run::<()>(&["FLUSHALL"]).await;
            stores.until_redis_has("c999", json!({ "line": "a" })).await;
        }
        is_over.set(true);
    };
    let read = async {
        while !is_over.get() {
            assert_eq!(tags_of(&registry, "c999").await.unwrap(), json!({ "line": "a" }));
        }
    };
    let write = async {
        let mut deleted = Vec::new();
        for number in (1000..FLEET).take_while(|_| !is_over.get()) {
            let path = format!("/v1/namespaces/shop/devices/d{number}");
            if replicas[number % 2].client.call("DELETE", &path).await.status == 204 {
                deleted.push(format!("d{number}"));
            }
        }
        deleted
    };
    let ((), (), deleted) = tokio::join!(empty, read, write);

    registry.sync().await.unwrap();
    let find = async |ids: Vec<String>| {
        let queries = Vec::from_iter(ids.into_iter().map(Find::Device));
        stores.redis_only().find(&queries).await.unwrap().into_iter().flatten().count()
    };
    assert!(!deleted.is_empty());
    assert_eq!(find(deleted).await, 0);
    assert_eq!(find((0..1000).map(|number| format!("d{number}")).collect()).await, 1000);
}

#[tokio::test]
async fn while_postgres_is_down_reads_and_events_go_on_and_other_changes_are_refused() {
    let stores = Stores::start().await;
    let replica = stores.replica().await;
    stores.durable().apply([device(1, "a")]).await.unwrap();
    stores.postgres.process.kill();

    let call =
        |method, id| replica.client.call(method, &format!("/v1/namespaces/shop/devices/{id}"));
    assert_eq!(call("DELETE", "d1").await.status, 503);
    assert_eq!((call("GET", "d1").await.status, call("GET", "d2").await.status), (200, 404));
    let event = "XADD weir:{shop.registry}:events * type online device d2 client c2";
    stores.redis.run::<()>(&Vec::from_iter(event.split(' '))).await;
    stores.until_redis_has("c2", json!({})).await;
    stores.postgres.restart().await;
    stores.until_saved("id = 'd2'", 1).await;

    stores.postgres.process.kill();
    stores.redis.run::<()>(&["FLUSHALL"]).await;
    assert_eq!(call("GET", "d1").await.status, 503);
}

#[tokio::test]
async fn overrides_come_back_and_one_that_was_reset_does_not() {
    let stack = Stack::with_postgres(
        json!({ "limits": [window("device", 5000, "1h")], "limit_headers": "ietf" }),
    )
    .await;
    show_the_limit(&stack).await;
    stack.weir("limit set device device=d1 --max 6000").await;
    stack.redis.run::<()>(&["SAVE"]).await;
    stack.weir("limit reset device device=d1").await;
    without_postgres(&stack.redis, "limit set device device=d2 --max 7000").await;
    let saved = "select count(value) from weir.records";
    eventually("it is saved", async || stack.postgres().number(saved).await == 1).await;
    let listed = stack.weir("limit list").await["overrides"].take();

    stack.redis.restart().await;
    until_quota_is(&stack, "d2", 7000).await;
    until_quota_is(&stack, "d1", 5000).await;
    stack.redis.run::<()>(&["FLUSHALL"]).await;
    until_quota_is(&stack, "d2", 7000).await;
    let is_restored =
        async || without_postgres(&stack.redis, "limit list").await["overrides"] == listed;
    eventually("Redis has the list again", is_restored).await;
}

#[tokio::test]
async fn with_no_postgres_doctor_names_a_redis_that_does_not_persist() {
    let redis = Redis::start().await;
    for (save, aof, level) in [("", "no", "warning"), ("60 1", "no", "ok"), ("", "yes", "ok")] {
        redis.run::<()>(&["CONFIG", "SET", "save", save, "appendonly", aof]).await;
        let first = &without_postgres(&redis, "doctor").await[0];
        assert_eq!((&first["check"], &first["level"]), (&json!("persistence"), &json!(level)));
    }
    redis.run::<()>(&["ACL", "SETUSER", "default", "-config"]).await;
    assert_eq!(without_postgres(&redis, "doctor").await[0]["level"], "ok");
}

#[tokio::test]
async fn a_record_that_the_databases_encoding_cannot_hold_holds_up_no_other() {
    let Stores { redis, postgres } = Stores::start().await;
    postgres.run("create database latin encoding 'LATIN1' locale 'C' template template0").await;
    let store = DurableStore::new(weir_native::Postgres::new(&postgres.url_of("latin")).unwrap());
    let registry = Registry::new(redis.client(), "shop".parse().unwrap()).with_store(Some(store));
    for (number, line) in [(1, "上海"), (2, "b")] {
        registry.apply([device(number, line)]).await.unwrap();
    }
    let saved = postgres.try_connect("latin").await.unwrap();
    assert_eq!(
        saved.query_one("select id from weir.records", &[]).await.unwrap().get::<_, &str>(0),
        "d2"
    );
    assert_eq!(tags_of(&registry, "c1").await.unwrap(), json!({ "line": "上海" }));
}
