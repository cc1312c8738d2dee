//! A note says whose request a key was, so it is sealed like an answer.

use weir::{Message, Turn};
use weir_core::idempotency::{Claim, Outcome};
use weir_native::idempotency::Resolution;
use weir_tests::{Postgres, Redis, Value, tools};

use super::settlements::{Keys, STORES, new_key};

const KEY: &str = "1111111111111111111111111111111111111111111111111111111111111111";
const NEWER_KEY: &str = "2222222222222222222222222222222222222222222222222222222222222222";

#[tokio::test]
async fn given_a_key_neither_store_holds_a_plain_note() {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let keys = Keys::new(&redis, postgres.client(), &[KEY]);
    for store in STORES {
        keys.claim(&new_key(store)).await;
        for outcome in [Outcome::Unknown, Outcome::Release, Outcome::Complete(None)] {
            keys.settle(&new_key(store), outcome).await;
        }
        let messages = keys.0.consumer(&keys.1, "billing").with_store(store);
        assert!(matches!(messages.claim(Message::new("order 17", b"")).await, Ok(Turn::First(_))));
    }
    let rows = postgres.connect().await.query("select note from weir.claims", &[]).await.unwrap();
    let mut notes: Vec<String> = rows.iter().map(|row| row.get(0)).collect();
    for key in redis.run::<Vec<String>>(&["KEYS", "*:claim:*"]).await {
        notes.push(redis.run(&["HGET", &key, "note"]).await);
    }
    assert_eq!(notes.len(), 10);
    assert!(notes.iter().all(|note| note.starts_with("sealed:") && !note.contains(' ')));
}

#[tokio::test]
async fn a_note_opens_with_its_key_whoever_resolved_it_and_a_plain_one_with_any() {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let [keyless, keyed, rotated] = [&[][..], &[KEY], &[NEWER_KEY, KEY]]
        .map(|answer_keys| Keys::new(&redis, postgres.client(), answer_keys));
    let note = async |keys: &Keys, claim: &Claim| keys.0.note(&keys.1, &keys.find(claim).await);
    for store in STORES {
        for operator in [&keyless, &rotated] {
            let (plain, sealed) = (new_key(store), new_key(store));
            for (writer, claim) in [(&keyless, &plain), (&keyed, &sealed)] {
                writer.settle(claim, Outcome::Unknown).await;
                operator.0.resolve(&operator.1, claim.key, Resolution::Ran(None)).await.unwrap();
                assert_eq!(note(&rotated, claim).await.as_ref(), Some(&claim.note));
            }
            assert_eq!(note(&keyless, &sealed).await, None);
        }
    }
}

#[tokio::test]
async fn weir_key_shows_a_note_or_says_that_it_is_sealed() {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let claim = new_key(STORES[0]);
    Keys::new(&redis, postgres.client(), &[KEY]).claim(&claim).await;
    let weir = |words: String| {
        let mut command = tools::weir();
        command.env("WEIR_REDIS", redis.url()).env("WEIR_POSTGRES", postgres.url());
        let output = command.args(words.split_whitespace()).args(["-n", "shop", "--json"]).output();
        serde_json::from_slice::<Value>(&output.unwrap().stdout).unwrap()
    };
    for (flag, expected) in
        [(format!("--answer-key {KEY}"), &*claim.note), (String::new(), "sealed")]
    {
        let (list, show) = (format!("key list {flag}"), format!("key show {} {flag}", claim.key));
        for shown in [&weir(list)[0], &weir(show)] {
            assert!(shown["request"].as_str().unwrap().contains(expected), "{shown}");
        }
    }
}
