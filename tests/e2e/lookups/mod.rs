//! A committed row is never answered 404 by Weir, and absent ids do not reach the application.

mod cache;
mod columns;
mod feed;
mod fences;
pub mod follower;
mod guard;
mod jobs;
mod peeks;
mod sharing;
mod triggers;
mod writes;

use std::sync::Arc;

use weir_tests::{Reply, Setup, Stack, Value, eventually, json};

use crate::limits::with;

const ITEMS: &str = "create table items (id bigint primary key, title text default 'A', price integer default 1); \
    insert into items (id) select generate_series(1, 100) union select -9223372036854775808;";

fn rule(settings: Value) -> Value {
    let items = json!({ "name": "items", "match": { "path": "/items/{id}" }, "id": "integer", "bloom": "items" });
    json!({ "lookups": [with(items, settings)] })
}

/// A stack with a guarded table of the ids 1 to 100, whose bloom is ready.
async fn shop(settings: Value) -> Stack {
    shop_with(Setup::new(rule(settings)), ITEMS, "").await
}

/// The application serves `items` as JSON, or a plain 404.
async fn shop_with(setup: Setup, schema: &str, attach_flags: &str) -> Stack {
    let stack = setup.postgres().start().await;
    stack.postgres().run(schema).await;
    let database = Arc::new(stack.postgres().connect().await);
    stack.app.handle(move |request| {
        let database = database.clone();
        async move {
            let id = request
                .path
                .split(['/', '?'])
                .nth(2)
                .unwrap_or_default()
                .replace("%37", "7")
                .parse::<i64>()
                .ok();
            let row = database
                .query_opt("select to_json(items)::text from items where id = $1::bigint", &[&id])
                .await;
            let reply = http::Response::builder().header("content-type", "application/json");
            let reply: http::Result<Reply> = match row.unwrap() {
                Some(row) => reply.body(row.get::<_, String>(0).into()),
                None => reply.status(404).body("{}".into()),
            };
            reply.unwrap()
        }
    });
    stack.weir(format!("bloom attach items --table items {attach_flags}").trim()).await;
    until_ready(&stack).await;
    stack
}

async fn until_ready(stack: &Stack) {
    eventually("the bloom is ready", async || {
        stack.service.metric("weir_bloom_ready").await >= 1.0
    })
    .await;
}

async fn item(stack: &Stack, id: impl std::fmt::Display) -> String {
    stack.get(&format!("/items/{id}")).await.outcome()
}
