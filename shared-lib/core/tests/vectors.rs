//! The bytes that are stored or sent, pinned. This runs natively and on wasm32, so the service and
//! the filter agree, and a release that changed any of them would lose what an earlier one stored.

#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;
use weir_core::{
    config::{ConnectionFact, Policy},
    digest::Hasher,
    http::{Answer, Headers, Request},
    idempotency::{Caller, Canonical, Claim, Decision, Identity, Outcome, Settle, Store},
    limits,
    lookups::{
        CacheEntry, CacheRead, CacheWrite, Cached, Check, Fill, IdKind, Pages, PagesReply,
        Presence,
        bloom::{Bloom, Layout},
        document_key,
    },
    tags::{
        Proxy, Tags,
        registry::{Device, Find},
    },
    wire::{self, Frame, Operation},
};

const CONFIG: &str = r#"{
    "namespace": "shop",
    "tags": { "user": { "jwt": "sub" }, "app": { "header": "x-app" } },
    "shard_by": "user",
    "limits": [{ "name": "user", "per": ["user", "app"], "cell": { "rate": 5, "period": "1s" } }],
    "idempotency": [
        { "name": "header", "caller": ["user"], "ignore": ["/sent"] },
        { "name": "fields", "caller": ["app"], "key": { "fields": ["/1"] } },
        { "name": "body", "caller": ["user"], "key": "body" }
    ]
}"#;

const BODIES: [(&str, &[u8]); 5] = [
    (
        "application/json",
        r#"{"z":[1.50,-0,1e400,null,true],"1":"é\n","sent":1,"long-name-a":{},"long-name-b":0}"#
            .as_bytes(),
    ),
    ("application/x-www-form-urlencoded", b"z=a+b&1=%ff&sent=1"),
    (
        "multipart/form-data; boundary=b",
        b"--b\r\nContent-Disposition: form-data; name=\"1\"\r\n\r\nx\r\n--b--",
    ),
    ("application/grpc", b"\0\0\0\0\x05\x08\x07\x12\x01a"),
    ("image/png", b"\x89PNG"),
];

struct Ann;

impl Proxy for Ann {
    fn metadata(&self, path: &[&str]) -> Option<serde_json::Value> {
        let jwt_claims = serde_json::json!({ "iss": "https://issuer.example", "sub": "ann" });
        let tokens = serde_json::json!({ "payload": jwt_claims });
        let all = serde_json::json!({ weir_core::tags::metadata::JWT_NAMESPACE: tokens });
        path.iter().try_fold(&all, |value, step| value.get(step)).cloned()
    }

    fn connection(&self, _: ConnectionFact) -> Option<Vec<u8>> {
        None
    }
}

fn request(content_type: &str) -> Request {
    Request::new(
        Headers::from_iter([
            (":method", "POST"),
            (":authority", "Shop.example:443"),
            (":path", "/orders/%37?b=2&a=1"),
            ("content-type", content_type),
            ("idempotency-key", "\"k\""),
            ("x-app", "cart"),
        ]),
        true,
    )
}

fn check(pinned: &str, lines: &[String]) {
    assert!(pinned.lines().eq(lines), "the bytes have changed to:\n{}\n", lines.join("\n"));
}

#[test]
fn keys_and_fingerprints() {
    let (config, mut lines) = (Policy::compile(CONFIG.as_bytes()).unwrap(), Vec::new());
    for (rule, (content_type, body)) in
        config.idempotency.iter().flat_map(|rule| BODIES.map(|body| (rule, body)))
    {
        let request = request(content_type);
        let tags = Tags::read(&config, &request, &Ann);
        let caller = Caller::of(&config, rule, &request, &tags, &Ann).unwrap();
        if let Ok(Identity { key, fingerprint, credential, .. }) =
            Identity::of(rule, &caller, &request, body)
        {
            lines
                .push(format!("{}, {content_type}: {key} {fingerprint} {credential:?}", rule.name));
        }
    }
    let large = format!(r#"[{{"b":-12e1,"a":"{}"}},7]"#, "x".repeat(5000));
    let large = Canonical::json(large.as_bytes(), &[], &[]).unwrap();
    lines.push(format!("a large object: {}", hex::encode(large.bytes)));
    check(include_str!("fixtures/keys-1.txt"), &lines);
}

#[test]
fn bloom_pages() {
    let mut bloom = Bloom::empty(Layout { seed: 0x0123_4567_89ab_cdef, pages: 4 });
    (0..3000).for_each(|id| _ = bloom.insert(id.to_string().as_bytes()));
    bloom.insert(&[b'x'; 500]);
    let pages =
        bloom.pages().iter().map(|page| Hasher::new("page").part(page).finish().to_string());
    check(include_str!("fixtures/bloom-1.txt"), &pages.collect::<Vec<_>>());
}

fn exchange<O: Operation + PartialEq + std::fmt::Debug>(
    operation: O,
    replies: Vec<O::Reply>,
) -> String {
    let batch = [wire::begin_batch("shop", 250_000), wire::encode(&operation)].concat();
    assert_eq!(wire::decode_batch::<O>(&batch).map(|batch| batch.operations), Ok(vec![operation]));
    let frames =
        replies.into_iter().map(Frame::Reply).chain([Frame::Failed("why".into()), Frame::Again]);
    format!("{} {} {}", O::PATH, hex::encode(batch), hex::encode(wire::encode_reply(frames)))
}

#[test]
fn wire_messages_and_stored_answers() {
    let (config, request) = (Policy::compile(CONFIG.as_bytes()).unwrap(), request("text/plain"));
    let tags = Tags::read(&config, &request, &Ann);
    // The fixture's first message is a charge, which is no longer sent so. Redis still has its key.
    let (charge, others) = include_str!("fixtures/wire-1.txt").split_once('\n').unwrap();
    let selection = limits::select(&config, limits::Work::Request(&request), &tags);
    assert!(charge.contains(&hex::encode(selection.charges[0].key)));

    let trailers = Headers::from_iter([("grpc-status", "0")]);
    let answer = Answer {
        trailers,
        ..Answer::new(201, Headers::from_iter([("location", "/1")]), vec![0xff])
    };
    let stored = answer.encode();
    assert_eq!(Answer::decode(&stored), Ok(answer));

    let (key, note) = (Hasher::new("key").finish(), "note".to_owned());
    let claim = Claim {
        key,
        fingerprint: key,
        credential: Some(key),
        owner: [7; 16],
        store: Store::Redis,
        deadline: 1,
        ttl: 2,
        recover: true,
        note,
    };
    let (items, document) = (|| "items".to_owned(), document_key("7"));
    let entry = CacheEntry { collection: items(), document, variant: [1; 16] };
    let fill = Fill::Store { variant: [2; 16], ttl: 3, detail: vec![4], meta: Some(vec![5]) };
    let device =
        Device { id: "d".into(), tags: [("line".into(), "a".into())].into(), online: true };
    let decisions = vec![
        Decision::Won { recovery: true },
        Decision::Replay { answer: stored, expires_in: 9 },
        Decision::NotStored,
        Decision::Running,
        Decision::Unknown,
        Decision::OtherPayload,
        Decision::OtherCredential,
    ];
    let presences =
        [Presence::Maybe, Presence::Absent, Presence::Missing, Presence::NotReady("why".into())];
    let cached = vec![
        Cached::Hit { answer: vec![1], age: 2 },
        Cached::Miss([3; 16]),
        Cached::Filling,
        Cached::Bypass,
    ];

    let lines = [
        exchange(Find::Client("c".into()), vec![Some(device), None]),
        exchange(claim.clone(), decisions),
        exchange(
            Settle { claim: claim.clone(), outcome: Outcome::Complete(Some(vec![1])) },
            vec![()],
        ),
        exchange(Settle { claim, outcome: Outcome::Release }, vec![()]),
        exchange(
            Check { bloom: items(), kind: IdKind::Uuid, id: "7".into(), missed: Some(1) },
            presences.map(|p| (p, 9)).into(),
        ),
        exchange(
            Pages { bloom: items(), first: 64 },
            vec![Some(PagesReply { layout: Layout { seed: 1, pages: 2 }, pages: vec![3] })],
        ),
        exchange(
            CacheRead {
                entry: entry.clone(),
                meta: true,
                missing_variant: None,
                follows_feed: true,
            },
            cached,
        ),
        exchange(CacheWrite::Finish { entry, version: [6; 16], fill }, vec![()]),
        exchange(CacheWrite::Invalidate { collection: items(), document }, vec![()]),
    ];
    check(others, &lines);
}
