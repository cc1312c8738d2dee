//! Which requests the bloom and the remembered 404s stop.

use tonic::Code;
use weir_tests::{Setup, Stack, eventually, grpc, join_all, json};

use super::{ITEMS, item, rule, shop, shop_with, until_ready};
use crate::{in_turn, limits::with};

#[tokio::test]
async fn absent_ids_stop_at_weir_and_real_ones_cost_no_callout() {
    let stack = shop(json!({})).await;
    stack.until_refused("/items/0").await;
    stack.envoy.counts("bloom__items__loaded", 1).await;
    let (runs, client) = (stack.app.runs(), stack.http2());
    let absent =
        join_all((1000..3000).map(|id| client.get(&format!("/items/{id}")).into_future())).await;
    assert!(absent.iter().all(|response| response.outcome() == "404 not_found"));
    assert_eq!(stack.app.runs(), runs);

    stack.service.process.freeze();
    let callouts = stack.envoy.stat("^cluster.weir.upstream_rq_total$").await;
    for id in 1..=100 {
        assert_eq!(item(&stack, id).await, "200");
    }
    assert_eq!(stack.envoy.stat("^cluster.weir.upstream_rq_total$").await, callouts);
}

#[tokio::test]
async fn every_spelling_is_one_id_and_what_is_no_id_passes() {
    let stack = shop(json!({ "match": { "path": "/items/{id}", "except": ["/items/404"] } })).await;
    stack.until_refused("/items/0").await;
    for spelling in ["7", "007", "+7", "%37", "-9223372036854775808"] {
        assert_eq!(item(&stack, spelling).await, "200", "{spelling}");
    }
    for absent in ["0777", "-7", "777/", "777;v=1", "99999999999999999999999999"] {
        assert_eq!(item(&stack, absent).await, "404 not_found", "{absent}");
    }
    for passes in ["search", "777.0", "0x777", "%ff", "404", "777/parts"] {
        assert_eq!(item(&stack, passes).await, "404", "{passes}");
    }
    assert_eq!(
        stack.call("PUT", "/items/777").await.outcome(),
        "404",
        "a write may be about to create it"
    );
}

#[tokio::test]
async fn uuids_ignore_case_and_hyphens_and_text_keeps_its_case() {
    const UUID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    let lookups = json!([
        { "name": "u", "match": { "path": "/u" }, "id": "uuid", "from": { "query": "id" }, "bloom": "u" },
        { "name": "h", "match": { "path": "/h" }, "id": "text", "from": { "header": "x-id" }, "bloom": "t" },
        { "name": "t", "match": { "path": "/t/{id}" }, "id": "text", "bloom": "t",
          "not_found": { "body": "no such thing", "content_type": "text/plain" } },
        { "name": "mistyped", "match": { "path": "/m/{id}" }, "id": "integer", "bloom": "t" },
    ]);
    let stack = Stack::with_postgres(json!({ "lookups": lookups })).await;
    let rows =
        format!("('{UUID}', 'Ab'), (null, 'a;b'), (null, 'a/b'), (null, 'é \\'), (null, '007')");
    stack
        .postgres()
        .run(&format!(
            r#"create table "Odd; t" (u uuid, "T ""x" varchar); insert into "Odd; t" values {rows}"#
        ))
        .await;
    for (name, column) in [("u", "u"), ("t", "T \"x")] {
        let attached = stack
            .try_weir(&["bloom", "attach", name, "--table", r#""Odd; t""#, "--column", column])
            .await;
        assert!(attached.status.success(), "{attached:?}");
    }
    stack.until_refused("/u?id=00000000-0000-0000-0000-000000000000").await;
    eventually("text is guarded", async || stack.get("/t/ab").await.text() == "no such thing")
        .await;

    let uuids = [
        UUID.to_uppercase(),
        UUID.replace('-', ""),
        format!("{}&id={UUID}", UUID.replace('a', "b")),
    ];
    let texts =
        ["/t/Ab", "/t/a;b", "/t/a%3Bb", "/t/a%2Fb", "/t/%C3%A9%20%5C", "/m/007"].map(str::to_owned);
    for path in uuids.map(|id| format!("/u?id={id}")).iter().chain(&texts) {
        assert_eq!(stack.get(path).await.status, 200, "{path}");
    }
    assert_eq!(stack.get("/t/Ab.json").await.status, 200, "Rails reads this id as `Ab`");
    assert_eq!(stack.get("/h").header("x-id", "Ab").await.status, 200);
    eventually("headers are guarded", async || {
        stack.get("/h").header("x-id", "AB").await.status == 404
    })
    .await;
}

#[tokio::test]
async fn an_id_in_a_protobuf_field_gets_not_found() {
    let stack =
        shop(json!({ "match": { "path": grpc::CREATE }, "from": { "protobuf": "/1" } })).await;
    let client = grpc::Client::connect(stack.address).await;
    assert_eq!(client.create(grpc::order(777, ""), &[]).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(client.create(grpc::order(7, ""), &[]).await.unwrap().get_ref().run, 1);
}

#[tokio::test]
async fn a_bloom_beyond_the_proxys_budget_is_still_exact() {
    let setup = Setup::new(with(rule(json!({})), json!({ "memory": { "bloom": "8KB" } })));
    let stack = shop_with(setup, ITEMS, "").await;
    stack.until_refused("/items/0").await;
    for id in 1..=100 {
        assert_eq!(
            [item(&stack, id).await, item(&stack, id + 100).await],
            ["200", "404 not_found"]
        );
    }
}

#[tokio::test]
async fn a_deleted_row_is_remembered_as_missing_until_it_is_back() {
    let stack = shop(json!({ "cache_missing": "1h" })).await;
    stack.postgres().run("delete from items where id = 7").await;
    let client = stack.keep_alive();
    let outcomes: Vec<_> = in_turn(4, || client.get("/items/7"))
        .await
        .iter()
        .map(|response| response.outcome())
        .collect();
    assert_eq!(outcomes, ["404", "404 not_found", "404 not_found", "404 not_found"]);
    stack.envoy.counts("lookup__items__remembered_missing", 3).await;
    stack.envoy.counts("lookup__items__false_positive", 1).await;

    stack.postgres().run("insert into items (id) values (7)").await;
    assert_eq!(client.get("/items/7").await.status, 200);
}

#[tokio::test]
async fn a_404_that_is_late_or_about_permissions_is_not_believed() {
    let stack = shop_with(
        Setup::new(rule(json!({ "cache_missing": "1h" }))).envoy(|e| e.workers = 1),
        ITEMS,
        "",
    )
    .await;
    stack.postgres().run("delete from items where id = 7").await;
    let held = tokio::spawn(stack.get("/items/7").header("x-reply-when", "released").into_future());
    stack.app.until_runs(1).await;
    weir_tests::sleep_ms(100).await;
    stack.postgres().run("insert into items (id) values (7)").await;
    stack.app.release();
    held.await.unwrap();
    assert_eq!(item(&stack, 7).await, "200");

    in_turn(3, || stack.get("/items/8").header("x-reply-status", "404")).await;
    assert_eq!((item(&stack, 8).await.as_str(), stack.app.runs()), ("200", 6));
}

#[tokio::test]
async fn with_no_table_a_404_is_kept_only_if_it_is_the_same_for_everybody() {
    let plain = json!({ "bloom": null, "cache_missing": "1h", "accept_stale_404": true });
    let stack = Stack::start(rule(plain.clone())).await;
    let then = async |id: u8, marked: &str| {
        let get = || stack.get(&format!("/items/{id}"));
        let bobs = get().header("x-reply-status", "404");
        bobs.header("x-reply-header", format!("cache-control: {marked}")).await;
        get().await.status
    };
    assert_eq!(
        [then(1, "max-age=60").await, then(2, "private").await, then(3, "public").await],
        [200, 200, 404]
    );
    stack.call("PUT", "/items/003").await;
    assert_eq!(stack.get("/items/3").await.status, 200);

    assert!(stack.reload(rule(crate::limits::with(plain, json!({ "public": true })))).await);
    assert_eq!([then(4, "max-age=60").await, then(5, "private").await], [404, 200]);
}

#[tokio::test]
async fn at_zero_percent_nothing_is_refused_and_wrong_absences_are_counted() {
    let stack = shop(json!({ "enforce": "0%" })).await;
    until_ready(&stack).await;
    assert_eq!(item(&stack, 777).await, "404");
    assert_eq!(stack.get("/items/778").header("x-reply-status", "200").await.status, 200);
    stack.envoy.counts("lookup__items__would_refuse", 2).await;
    stack.envoy.counts("lookup__items__wrongly_absent", 1).await;
}
