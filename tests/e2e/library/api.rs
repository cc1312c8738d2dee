//! The service's JSON API for consumers, and its OpenAPI document.

use weir_tests::{Response, Service, Value, json, sleep_ms};

use super::Stores;
use crate::limits::with;

async fn post(service: &Service, verb: &str, body: impl ToString) -> Response {
    service.client.post(&format!("/v1/namespaces/shop/messages/{verb}")).json(body).await
}

fn claim_of(id: &str, settings: Value) -> Value {
    with(json!({ "consumer": "billing", "id": id, "payload": [1] }), settings)
}

#[tokio::test]
async fn a_claim_is_repeated_extended_completed_and_counted() {
    let stores = Stores::start().await;
    let service = stores.serve().await;
    let claim = async |settings: Value| post(&service, "claim", claim_of("m1", settings)).await;
    let attempt = json!({ "attempt": "0123456789abcdef0123456789ABCDEF", "deadline": "200ms" });

    let ticket = claim(attempt.clone()).await.json()["ticket"].take();
    assert_eq!(
        claim(attempt).await.json(),
        json!({ "turn": "first", "ticket": ticket, "recovery": false })
    );
    assert_eq!(claim(json!({ "consumer": "shipping" })).await.json()["turn"], "first");
    sleep_ms(300).await;
    let unknown = claim(json!({})).await.json();
    let shown = service
        .client
        .get(&format!("/v1/namespaces/shop/keys/{}", unknown["key"].as_str().unwrap()))
        .await;
    assert_eq!([&unknown["turn"], &shown.json()["state"]], ["unknown"; 2]);

    assert_eq!(
        post(&service, "extend", json!({ "ticket": ticket, "deadline": "10m" })).await.status,
        204
    );
    let running = claim(json!({})).await.json();
    assert!(
        running["turn"] == "running"
            && (500..=601).contains(&running["retry_after"].as_u64().unwrap())
    );
    let complete = format!(r#"{{"ticket":{ticket},"result":123456789012345678901234567890}}"#);
    assert_eq!(post(&service, "complete", complete).await.status, 204);
    assert_eq!(
        claim(json!({})).await.text(),
        r#"{"turn":"duplicate","result":123456789012345678901234567890}"#
    );
    for (outcome, count) in [("first", 3.0), ("unknown", 1.0), ("completed", 1.0)] {
        assert_eq!(
            service
                .metric(&format!(r#"weir_messages_total{{namespace="shop",outcome="{outcome}"#))
                .await,
            count
        );
    }
}

#[tokio::test]
async fn a_superseded_ticket_gets_409_and_bad_input_400() {
    let stores = Stores::start().await;
    let service = stores.serve().await;
    let stale =
        post(&service, "claim", claim_of("m", json!({ "deadline": "1ms" }))).await.json()["ticket"]
            .take();
    sleep_ms(20).await;
    assert_eq!(
        post(&service, "claim", claim_of("m", json!({ "on_unknown": "forward" }))).await.json()["recovery"],
        true
    );
    assert_eq!(post(&service, "complete", json!({ "ticket": stale })).await.status, 409);
    assert_eq!(
        post(&service, "extend", json!({ "ticket": stale, "deadline": "1s" })).await.status,
        409
    );

    assert_eq!(post(&service, "release", json!({ "ticket": "x" })).await.status, 400);
    assert_eq!(post(&service, "complete-batch", json!({})).await.json()["status"], 404);
    for wrong in [
        json!({ "id": "" }),
        json!({ "id": null }),
        json!({ "key": "body" }),
        json!({ "id": null, "key": { "fields": ["/absent"] } }),
        json!({ "attempt": "1" }),
        json!({ "ignore": ["sent_at"] }),
    ] {
        assert_eq!(
            post(&service, "claim", claim_of("n", wrong.clone())).await.status,
            400,
            "{wrong}"
        );
    }
}

#[tokio::test]
async fn a_ticket_ends_its_claim_only_in_its_own_namespace() {
    let stores = Stores::start().await;
    let service = stores.serve().await;
    let ticket = post(&service, "claim", claim_of("m", json!({}))).await.json()["ticket"].take();
    for verb in ["complete", "release"] {
        let elsewhere = service.client.post(&format!("/v1/namespaces/mail/messages/{verb}"));
        assert_eq!(elsewhere.json(json!({ "ticket": ticket })).await.status, 400);
    }
    let (as_in_0_1_0, _) = ticket.as_str().unwrap().split_once('.').unwrap();
    assert_eq!(post(&service, "complete", json!({ "ticket": as_in_0_1_0 })).await.status, 204);
    assert_eq!(post(&service, "claim", claim_of("m", json!({}))).await.json()["turn"], "duplicate");
}

#[tokio::test]
async fn a_batch_has_a_turn_for_each_claim() {
    let stores = Stores::start().await;
    let service = stores.serve().await;
    let by_field = |at: u32| {
        let payload = json!({ "order": 7, "at": at });
        json!({ "consumer": "billing", "key": { "fields": ["/order"] }, "ignore": ["/at"], "payload": payload })
    };
    let mut claims = vec![by_field(1), claim_of("", json!({})), by_field(2)];
    claims.extend((0..997).map(|number| claim_of(&number.to_string(), json!({}))));
    let turns =
        post(&service, "claim-batch", json!({ "claims": claims })).await.json()["turns"].take();
    let names =
        Vec::from_iter(turns.as_array().unwrap().iter().map(|it| it["turn"].as_str().unwrap()));
    assert_eq!((names[1], &turns[1]["error"]["status"]), ("error", &json!(400)));
    assert_eq!((names[0].min(names[2]), names[0].max(names[2])), ("first", "running"));
    assert_eq!(names[3..], ["first"; 997]);

    claims.push(by_field(3));
    assert_eq!(post(&service, "claim-batch", json!({ "claims": claims })).await.status, 400);
}

#[tokio::test]
async fn the_openapi_document_has_each_call_of_the_manual_and_no_loose_reference() {
    let stores = Stores::start().await;
    let document = stores.serve().await.client.get("/openapi.json").await.json();
    let manual =
        std::fs::read_to_string(weir_tests::tools::repository().join("docs/operations.md"))
            .unwrap();
    let is_call = |cell: &&str| {
        ["GET /", "POST /", "PUT /", "PATCH /", "DELETE /"].iter().any(|it| cell.starts_with(it))
    };
    let listed = manual.lines().filter_map(|line| line.strip_prefix("| `")).filter(is_call).count();
    let paths = document["paths"].as_object().unwrap();
    assert_eq!(paths.values().map(|it| it.as_object().unwrap().len()).sum::<usize>(), listed);

    for reference in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
    let schemas = &document["components"]["schemas"];
    assert!(
        schemas["ClaimBody"]["properties"]["attempt"].is_object()
            && schemas["Claimed"]["properties"]["retry_after"].is_object()
    );
}

#[tokio::test]
async fn one_attempt_gets_one_ticket_for_a_message_that_is_twice_in_a_batch() {
    let stores = Stores::start().await;
    let claim = claim_of("订单", json!({ "attempt": "7".repeat(32) }));
    let turns = post(&stores.serve().await, "claim-batch", json!({ "claims": [claim, claim] }))
        .await
        .json();
    assert_eq!([&turns["turns"][0]["turn"], &turns["turns"][1]["turn"]], ["first", "running"]);
}

#[tokio::test]
async fn a_forgotten_key_is_not_brought_back_by_a_late_copy() {
    let stores = Stores::start().await;
    let service = stores.serve().await;
    for id in (0..30).map(|number| number.to_string()) {
        let claim = async || post(&service, "claim", claim_of(&id, json!({}))).await.json();
        post(&service, "complete", json!({ "ticket": claim().await["ticket"], "result": 1 })).await;
        let forget = service
            .client
            .call("DELETE", &format!("/v1/namespaces/shop/keys/{id}?@consumer=billing"));
        let (forgotten, _) =
            tokio::join!(forget.into_future(), weir_tests::join_all((0..6).map(|_| claim())));
        assert_eq!(forgotten.status, 204);
        assert_ne!(claim().await["turn"], "duplicate");
    }
}

#[tokio::test]
async fn sql_compares_a_payloads_numbers_by_value_and_its_strings_by_text() {
    let stores = Stores::start().await;
    let (_weir, client) = (stores.open().await, stores.postgres.connect().await);
    for (id, first, second, turn) in [
        ("a", "[30, 1.5, 100]", "[30.00, 1.50, 1e2]", "duplicate"),
        ("b", "[1.501]", "[1.51]", "other_payload"),
        ("c", r#"["\"1.0"]"#, r#"["\"1"]"#, "other_payload"),
    ] {
        for (payload, turn) in [(first, "first"), (second, turn)] {
            let sql = "select weir.claim_message('shop', 'billing', $1, $2::text::jsonb)";
            assert_eq!(
                client.query_one(sql, &[&id, &payload]).await.unwrap().get::<_, &str>(0),
                turn
            );
        }
    }
}
