//! The two-level JSON cache.

use weir_tests::{Setup, Stack, Value, eventually, json, sleep_ms};

use super::{ITEMS, rule, shop, shop_with};
use crate::{at_once, in_turn, limits::with, passed};

fn cached() -> Value {
    json!({ "cache": { "ttl": "10m", "public": true, "meta": ["/title", "/price", "/maker/name"] } })
}

/// A cache with no bloom, before an application that answers `{"run": N}`.
pub async fn plain_cache() -> Stack {
    Setup::new(rule(with(cached(), json!({ "bloom": null }))))
        .envoy(|envoy| envoy.workers = 1)
        .start()
        .await
}

pub async fn until_cached(stack: &weir_tests::Client, path: &str) {
    eventually("it is cached", async || stack.get(path).await.header("age").is_some()).await;
}

#[tokio::test]
async fn the_meta_view_is_the_same_on_a_miss_and_on_a_hit_that_never_loads_the_detail() {
    let schema = format!(
        "{ITEMS} alter table items add maker json, add story text default repeat('x', 300000)"
    );
    let stack = shop_with(Setup::new(rule(cached())), &schema, "").await;
    let meta = json!({ "title": "A", "price": 1 });
    let miss = stack
        .get("/items/7?view=meta")
        .header("accept-encoding", "gzip")
        .header("x-reply-header", "etag: \"1\"")
        .await;
    assert_eq!((miss.json(), miss.header("etag")), (meta.clone(), None));
    let asked = &stack.app.received()[0];
    assert_eq!((asked.path.as_str(), asked.header("accept-encoding")), ("/items/7", None));

    until_cached(&stack, "/items/7?view=meta").await;
    let (runs, received) = (stack.app.runs(), async || {
        stack.envoy.stat("^cluster.weir.upstream_cx_rx_bytes_total$").await
    });
    let before = received().await;
    assert_eq!(stack.get("/items/7?view=meta").await.json(), meta);
    assert!(received().await - before < 100_000);
    assert_eq!(stack.get("/items/7").await.json()["story"].as_str().map(str::len), Some(300_000));
    assert_eq!(stack.call("HEAD", "/items/7").await.status, 200);
    assert_eq!(stack.app.runs(), runs);

    stack.postgres().run("update items set story = repeat('x', 3000000) where id = 8").await;
    assert_eq!(
        stack.get("/items/8?view=meta").await.json(),
        meta,
        "too large to keep, and still cut down"
    );
}

#[tokio::test]
async fn a_write_through_any_proxy_clears_every_spelling_before_it_returns() {
    let stack = plain_cache().await;
    let (second, _service) = stack.another_proxy().await;
    for write in ["/items/7", "/items/0007/price"] {
        let spellings = ["/items/7", "/items/007", "/items/%37?view=meta"];
        for path in spellings {
            until_cached(&stack, path).await;
        }
        let written = second.client.call("PATCH", write).header("x-reply-bytes", "3000000").await;
        assert_eq!(written.body.len(), 3_000_000);
        for path in spellings {
            assert_eq!(stack.get(path).await.header("age"), None, "{path}");
        }
    }
}

#[tokio::test]
async fn a_write_by_sql_clears_the_document_also_from_a_watched_table() {
    let schema = format!("{ITEMS} create table prices (item_id integer)");
    let stack = shop_with(Setup::new(rule(cached())), &schema, "--watch prices.item_id").await;
    for sql in [
        "update items set title = 'B' where id = 7",
        "insert into prices values (7)",
        "delete from prices",
        "truncate prices",
    ] {
        until_cached(&stack, "/items/7").await;
        stack.postgres().run(sql).await;
        // By then the document is gone, or the cache knows that it is behind and stands aside.
        sleep_ms(1000).await;
        let after = stack.get("/items/7").await;
        assert_eq!((after.header("age"), &after.json()["title"]), (None, &json!("B")), "{sql}");
    }
}

#[tokio::test]
async fn an_answer_that_a_write_has_overtaken_is_not_stored() {
    let stack = plain_cache().await;
    let stale =
        tokio::spawn(stack.get("/items/7").header("x-reply-when", "released").into_future());
    stack.app.until_runs(1).await;
    stack.call("PUT", "/items/7").await;
    stack.app.release();
    assert_eq!(stale.await.unwrap().json()["run"], 1);
    sleep_ms(200).await;
    assert_eq!(stack.get("/items/7").await.json()["run"], 3);
}

#[tokio::test]
async fn a_forwarded_tag_keeps_its_documents_apart() {
    let tags = json!({ "tags": { "site": { "header": "x-site", "forward": "x-tenant" } } });
    let stack = Stack::start(with(rule(with(cached(), json!({ "bloom": null }))), tags)).await;
    for (site, run) in [("a", 1), ("b", 2), ("a", 1)] {
        assert_eq!(stack.get("/items/7").header("x-site", site).await.json()["run"], run);
    }
}

#[tokio::test]
async fn each_origin_gets_its_own_cors_header_once() {
    let added = json!([{ "header": { "key": "x-route", "value": "1" } }]);
    let setup = Setup::new(rule(with(cached(), json!({ "bloom": null })))).envoy(move |envoy| {
        envoy.workers = 1;
        envoy.edit_routes(|routes| routes[0]["response_headers_to_add"] = added.clone());
    });
    let stack = setup.start().await;
    stack.app.handle(async |request| {
        let mut reply = http::Response::builder()
            .header("content-type", "application/json")
            .header("vary", "Origin");
        if let Some(origin) = request.header("origin") {
            reply = reply.header("access-control-allow-origin", origin);
        }
        reply.body("{}".into()).unwrap()
    });
    until_cached(&stack, "/items/7").await;
    for origin in ["https://a.example", "https://b.example"] {
        let twice = in_turn(2, || stack.get("/items/7").header("origin", origin)).await;
        assert!(twice[1].header("age").is_some());
        for response in twice {
            assert_eq!(
                Vec::from_iter(response.headers.get_all("access-control-allow-origin")),
                [origin]
            );
            assert_eq!(response.headers.get_all("x-route").iter().count(), 1);
        }
    }
    assert_eq!(stack.get("/items/7").await.header("access-control-allow-origin"), None);
}

#[tokio::test]
async fn a_hundred_requests_share_one_miss_although_its_client_hangs_up() {
    let stack = shop(cached()).await;
    until_cached(&stack, "/items/1").await;
    let runs = stack.app.runs();
    let first = stack.get("/items/7").header("x-reply-when", "released").hang_up(async {
        stack.app.until_runs(runs + 1).await;
        sleep_ms(300).await;
    });
    let others = async {
        stack.app.until_runs(runs + 1).await;
        at_once(100, || stack.get("/items/7")).await
    };
    let ((), others) = tokio::join!(first, others);
    assert_eq!((passed(&others), stack.app.runs()), (100, runs + 2));
}

#[tokio::test]
async fn a_meta_view_may_come_from_an_answer_that_ends_in_trailers_even_with_no_body() {
    let stack = plain_cache().await;
    let client = stack.http2();
    let view = |id| client.get(&format!("/items/{id}?view=meta")).header("x-reply-trailer", "1");
    assert_eq!(view(1).await.json(), json!({}));
    let empty = view(2).header("x-reply-bytes", "0").await;
    assert_eq!((empty.status, empty.text().as_str()), (200, ""));
}

#[tokio::test]
async fn a_meta_view_may_come_from_chunks_that_are_larger_than_envoys_buffer() {
    let setup = Setup::new(rule(with(cached(), json!({ "bloom": null }))));
    let setup = setup
        .envoy(|envoy| envoy.listeners()[0]["per_connection_buffer_limit_bytes"] = 4096.into());
    let stack = setup.start().await;
    stack.app.handle(async |_| {
        let document = json!({ "story": "x".repeat(3_000_000), "title": "A" }).to_string();
        let reply = http::Response::builder().header("content-type", "application/json");
        reply.body(document.into()).unwrap()
    });
    assert_eq!(stack.get("/items/7?view=meta").await.json(), json!({ "title": "A" }));
}
