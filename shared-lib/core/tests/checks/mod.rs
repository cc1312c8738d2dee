//! What must hold of each parser on any input. The fuzz targets and the property tests share these.

use std::sync::LazyLock;

use weir_core::{
    config::{ConnectionFact, Pointer, Policy},
    http::{
        Answer, Headers, Path, Request,
        encoding::{self, Decoded},
    },
    idempotency::{
        Caller, Canonical, Claim, Settle, carried, header_key, json as canonical_json, trace,
    },
    limits::{self, Charges, Counter},
    lookups::{CacheWrite, Check, IdKind, Vary, cache_rules, meta},
    mqtt::{Link, Malformed},
    tags::{Proxy, Tags, UserAgentPart, metadata},
    wire,
};

pub const ALL: [fn(&[u8]); 6] = [json, bodies, heads, batches, config, mqtt];

static KEYED: LazyLock<Policy> = LazyLock::new(|| {
    let json = br#"{
        "namespace": "a", "service": { "cluster": "a" },
        "tags": { "a": { "cookie": "a" }, "b": { "header": "authorization" }, "c": { "path": "/{c}/**" } },
        "idempotency": [{ "name": "a", "caller": ["address"] }],
        "lookups": [{ "name": "a", "id": "text", "from": { "query": "a" }, "cache": { "ttl": "1s" } }]
    }"#;
    Policy::compile(json).unwrap()
});

/// A proxy whose metadata, address and certificate are all these bytes.
struct Metadata<'a>(&'a [u8]);

impl Proxy for Metadata<'_> {
    fn metadata(&self, path: &[&str]) -> Option<serde_json::Value> {
        metadata::find(self.0, path)
    }

    fn connection(&self, _: ConnectionFact) -> Option<Vec<u8>> {
        Some(self.0.to_vec())
    }
}

fn pointers() -> Vec<Pointer> {
    ["/a", "/1", "/1/2", "/a/0"].into_iter().flat_map(str::parse).collect()
}

/// It accepts what serde_json does, and no more.
pub fn json(input: &[u8]) {
    let ours = canonical_json::canonical(input, &[], &[]);
    if ours.is_some() {
        assert!(serde_json::from_slice::<serde::de::IgnoredAny>(input).is_ok());
    } else if serde_json::from_slice::<serde_json::Value>(input).is_ok() {
        // Only an exponent of 19 digits or more is left to be compared by its bytes.
        assert!(input.windows(19).any(|run| run.iter().all(u8::is_ascii_digit)));
    }
    if let Ok(value) = serde_json::from_slice::<serde_json::Value>(input) {
        let of = |text: String| canonical_json::canonical(text.as_bytes(), &[], &[]).unwrap();
        assert_eq!(of(format!("{value}")), of(format!("{value:#}")));
    }
    assert_eq!(
        ours.is_some(),
        canonical_json::canonical(input, &pointers(), &pointers()).is_some()
    );
    meta::view(&Answer::new(200, Headers::default(), input.to_vec()), &pointers());
}

/// Forms, multipart, protobuf and gRPC frames.
pub fn bodies(input: &[u8]) {
    let types = [
        "application/x-www-form-urlencoded",
        "multipart/form-data; boundary=b",
        "application/protobuf",
        "application/grpc",
    ];
    for content_type in types {
        let request = Request::new(Headers::from_iter([("content-type", content_type)]), true);
        assert_eq!(
            Canonical::of(&request, input, &pointers(), &pointers()).fields.len(),
            pointers().len()
        );
    }
    for coding in ["gzip", "deflate"] {
        let headers = Headers::from_iter([("content-encoding", coding)]);
        if let Decoded::Bytes(bytes) = encoding::decode(&headers, input, 1000) {
            assert!(bytes.len() <= 1000);
        }
    }
}

/// Paths, queries, headers and ids.
pub fn heads(input: &[u8]) {
    let path = Path::of_target(input);
    let resolved = path.readings().next().unwrap_or_default();
    assert!(resolved.iter().all(|segment| !matches!(&segment[..], b"" | b"." | b"..")));

    let names = [
        ":path",
        ":authority",
        "content-type",
        "cache-control",
        "expires",
        "age",
        "vary",
        "idempotency-key",
        "connection",
        "baggage",
        "cookie",
        "authorization",
        "accept-encoding",
        "if-none-match",
    ];
    let request = Request::new(names.into_iter().map(|name| (name, input)).collect(), false);
    let _ = (request.host(), request.query("a").count(), meta::request_for_detail(&request));
    if let Ok(Some(key)) = header_key(&KEYED.idempotency[0], &request) {
        assert!(key.is_ascii() && key.len() <= 255);
    }
    let mut cleaned = request.headers.clone();
    trace::remove(&mut cleaned);
    assert!(!trace::is_in(&cleaned));
    for part in [UserAgentPart::Product, UserAgentPart::Version] {
        part.of(&String::from_utf8_lossy(input));
    }
    let answer = Answer::from_head(request.headers.clone());
    let _ = cache_rules::lifetime(&answer, true, std::time::Duration::MAX, Default::default());
    Vary::new(&KEYED, &KEYED.lookups[0]).learn(&answer);
    cache_rules::conditional(&request, answer);
    let tags = Tags::read(&KEYED, &request, &Metadata(input));
    let _ = Caller::of(&KEYED, &KEYED.idempotency[0], &request, &tags, &Metadata(input));
    carried::encode(&request.headers, &metadata::find(input, &[]).unwrap(), input.len());

    for kind in [IdKind::Integer, IdKind::Uuid, IdKind::Text] {
        if let Some(id) = kind.parse(input) {
            assert_eq!(kind.parse(id.as_bytes()), Some(id));
        }
    }
}

/// What the service reads from a filter, and a filter from the service.
pub fn batches(input: &[u8]) {
    let batch = [&wire::begin_batch("a", 1), input].concat();
    let _ = (wire::decode_batch::<Claim>(&batch), wire::decode_batch::<Settle>(&batch));
    let _ = (wire::decode_batch::<Check>(&batch), wire::decode_batch::<CacheWrite>(&batch));
    let _ = (wire::split_reply(input, 1), Answer::decode(input));
    let requests =
        wire::decode_batch::<Charges>(&batch).into_iter().flat_map(|batch| batch.operations);
    for request in requests {
        let mut counters = vec![Counter::default(); request.charges.len()];
        let pairs = counters.iter_mut().zip(&request.charges);
        let mut open = Vec::from_iter(pairs.map(|(it, charge)| it.open(charge.quota.terms(1), 1)));
        let verdicts = limits::decide(&request, &mut open).verdicts;
        assert!(verdicts.iter().flatten().all(|verdict| verdict.remaining <= verdict.size));
    }
}

pub fn config(input: &[u8]) {
    if let Ok(config) = Policy::compile(input) {
        config.advice();
    }
}

/// The first byte says how the rest is cut up. However that is, what is admitted goes on unchanged.
pub fn mqtt(input: &[u8]) {
    const CONNECT: &[u8] = b"\x10\x0e\0\x04MQTT\x05\x02\0\0\0\0\x01d";
    let Some((&choice, packets)) = input.split_first() else { return };
    let run = |mut link: Link, bytes: &[u8], refuses: bool| {
        let mut output = Vec::new();
        for piece in bytes.chunks(1 + usize::from(choice / 2)) {
            link.receive(piece.into())?;
            while let Some(packet) = link.session.next_packet()? {
                packet.demands().count();
                if refuses && link.session.can_refuse(&packet) {
                    link.session.refuse(&packet, true)?;
                } else {
                    link.session.admit(&packet)?;
                }
            }
            output.extend(link.take_output());
            if refuses {
                link.relay_from_broker(piece)?;
            }
        }
        Ok::<_, Malformed>(output)
    };
    let stream = [CONNECT, packets].concat();
    if let Ok(output) = run(Link::tcp(), &stream, false) {
        assert!(output.starts_with(CONNECT) && stream.starts_with(&output));
    }
    _ = run(Link::tcp(), &stream, true);
    _ = run(Link::tcp(), packets, false);
    let in_frame = [&[0x82, 0x80 | CONNECT.len() as u8, 0, 0, 0, 0], CONNECT, packets].concat();
    for bytes in [&in_frame, packets] {
        _ = run(Link::websocket(choice % 4 < 2), bytes, choice % 2 == 0);
        for head in [&b"GET / HTTP/1.1\r\nupgrade: websocket\r\n\r\n"[..], b"GET /"] {
            _ = run(Link::tcp(), &[head, bytes].concat(), choice % 2 == 0);
        }
    }
}
