//! Seeded property tests of the parsers and the bloom.

#![cfg(not(target_arch = "wasm32"))]

mod checks;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::Value;
use weir_core::{
    idempotency::json,
    lookups::bloom::{Bloom, Layout, Loader, PAGE_BYTES},
};

fn canonical(text: &str) -> Vec<u8> {
    json::canonical(text.as_bytes(), &[], &[]).unwrap_or_else(|| panic!("not JSON: {text}")).0
}

fn documents() -> impl Strategy<Value = Value> {
    let leaves = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        prop_oneof![-3..3_i64, any::<i64>()].prop_map(Value::from),
        prop_oneof!["[ab]{0,2}", any::<String>()].prop_map(Value::from),
    ];
    leaves.prop_recursive(4, 30, 5, |inner| {
        let members = prop::collection::btree_map("(prefix--)?[ab\"é]{0,2}", inner.clone(), 0..5);
        prop_oneof![
            prop::collection::vec(inner, 0..5).prop_map(Value::from),
            members.prop_map(Value::from_iter)
        ]
    })
}

/// The same document with its members reversed, and every string and number spelled another way.
fn respelled(value: &Value) -> String {
    let escaped = |text: &str| {
        format!(
            "\"{}\"",
            text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect::<String>()
        )
    };
    match value {
        Value::String(text) => escaped(text),
        Value::Number(number) if number.as_i64() == Some(0) => "-0.0e7".to_owned(),
        Value::Number(number) => format!("{number}0.00E-1"),
        Value::Array(items) => {
            format!("[ {}\t]", items.iter().map(respelled).collect::<Vec<_>>().join(" ,\n"))
        }
        Value::Object(members) => {
            let members = members
                .iter()
                .rev()
                .map(|(name, value)| format!("{} : {}", escaped(name), respelled(value)));
            format!("{{\r\n{}}}", members.collect::<Vec<_>>().join(","))
        }
        other => other.to_string(),
    }
}

/// Bytes made of the pieces that the parsers look for, so that they get past the first one.
fn near_syntax() -> impl Strategy<Value = Vec<u8>> {
    const PIECES: [&[u8]; 26] = [
        b"{",
        b"}",
        b"[",
        b"]",
        b"\"a\":",
        b"\"",
        b"\\",
        b"\\ud83d",
        b",",
        b"-",
        b"0",
        b"1.5e",
        b"null",
        b"/",
        b"..",
        b"%",
        b";",
        b"=",
        b"--b\r\n",
        b"\r\n",
        b"--b--",
        b"Content-Disposition: x; name=a",
        b"\x01",
        b"\x0a\x02",
        b"\0\0\0\0",
        b"\xff",
    ];
    let piece = prop_oneof![9 => prop::sample::select(&PIECES[..]).prop_map(Vec::from), 1 => any::<[u8; 2]>().prop_map(Vec::from)];
    prop::collection::vec(piece, 0..14).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn spelling_never_changes_a_canonical_form(document in documents()) {
        prop_assert_eq!(canonical(&document.to_string()), canonical(&respelled(&document)));
    }

    #[test]
    fn different_documents_have_different_canonical_forms(a in documents(), b in documents()) {
        prop_assert_eq!(canonical(&a.to_string()) == canonical(&b.to_string()), a == b);
    }

    #[test]
    fn no_input_panics_a_parser(input in near_syntax()) {
        checks::ALL.iter().for_each(|check| check(&input));
    }
}

#[test]
fn numbers_stay_exact_and_repeated_names_keep_their_order() {
    let all = [
        "9007199254740992",
        "9007199254740993",
        "0.1",
        "0.10000000000000001",
        "1e400",
        "1e-400",
        "0",
        "-1",
        "1",
        "10",
        "1e256",
        "\"1\"",
        r#"{"a":1,"a":2}"#,
        r#"{"a":2,"a":1}"#,
        r#"{"a":2}"#,
        r#"["a","b"]"#,
        r#"["ab"]"#,
        r#"{"\u0000a":1}"#,
        r#"{"a":1}"#,
    ];
    assert_eq!(std::collections::BTreeSet::from(all.map(canonical)).len(), all.len());
}

#[test]
fn a_large_object_is_compared_by_meaning_too() {
    let document = |members: [&str; 2], last: char| {
        let members = members.join(",").replace('_', &"x".repeat(5000));
        canonical(&format!("[{{{members}}}]").replace('?', &last.to_string()))
    };
    let (a, b) = (r#""a":"_""#, r#""b":{"c":"_?"}"#);
    assert_eq!(document([a, b], '1'), document([b, a], '1'));
    assert_ne!(document([a, b], '1'), document([a, b], '2'));
}

#[test]
fn names_that_begin_alike_are_ordered_too() {
    let long = format!(r#""same-start{}":0"#, "z".repeat(500_000));
    let (short, other) = (r#""same-start":0,"#.repeat(1000), r#""same-start-b":0,"#.repeat(30_000));
    let (one, two) =
        (format!("{{{short}{long},{other}\"a\":1}}"), format!("{{{other}{short}\"a\":1,{long}}}"));
    assert_eq!(canonical(&one), canonical(&two));
}

#[test]
fn nesting_is_bounded() {
    let nested =
        |depth| json::canonical(("[".repeat(depth) + &"]".repeat(depth)).as_bytes(), &[], &[]);
    assert!(nested(json::MAX_DEPTH).is_some() && nested(json::MAX_DEPTH + 1).is_none());
}

#[test]
fn a_bloom_holds_every_id_and_keeps_its_rate_at_capacity() {
    const RATE: f64 = 1e-3;
    let layout = Layout::sized_for(80_000, RATE, 1).unwrap();
    let (mut loader, mut one_by_one) = (Loader::new(layout), Bloom::empty(layout));
    for id in (0..layout.capacity(RATE)).map(|id| id.to_string()) {
        loader.add(layout.locate(id.as_bytes()));
        one_by_one.insert(id.as_bytes());
    }
    let bloom = loader.finish();
    assert!(bloom.pages() == one_by_one.pages());
    assert!((0..layout.capacity(RATE)).all(|id| bloom.may_hold(id.to_string().as_bytes())));
    let passed =
        (1..=200_000).filter(|id: &i32| bloom.may_hold((-id).to_string().as_bytes())).count();
    assert!((150..270).contains(&passed), "{passed} of 200,000");

    let pages = Layout::sized_for(10_000_000, 1e-7, 1).unwrap().pages as usize;
    assert!(pages * PAGE_BYTES < 56_000_000);
}
