//! The commands that need no store, and the manual's examples.

use std::{
    fs,
    io::Write,
    process::{Output, Stdio},
};

use weir_core::config::Policy;
use weir_tests::{Setup, Value, json, tools};

use crate::limits::with;

fn weir(arguments: &[&str], input: &str) -> Output {
    let mut command = tools::weir();
    let mut child = command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

fn json_of(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[test]
fn check_names_the_wrong_field_and_points_out_forgeable_tags() {
    let wrong =
        weir(&["check", "-"], r#"{"namespace": "a", "limits": [{"name": "a", "windw": {}}]}"#);
    assert!(!wrong.status.success());
    assert!(
        String::from_utf8_lossy(&wrong.stderr)
            .contains("limits[0].windw: unknown field `windw`, expected one of")
    );

    let tags = json!({ "a": { "header": "a" }, "b": { "jwt": "b" } });
    let limit = json!({ "name": "a", "per": ["a", "b", "address"], "window": { "max": 1, "period": "1s" } });
    let saved_on_windows =
        format!("\u{feff}{:#}\r\n", json!({ "namespace": "a", "tags": tags, "limits": [limit] }));
    let advice = json_of(&weir(&["check", "-", "--json"], &saved_on_windows))["advice"].clone();
    assert!(
        advice[0].as_str().unwrap().starts_with("limits[0].per: a client can forge `a`")
            && advice[1].is_null()
    );
}

#[tokio::test]
async fn explain_shows_the_key_that_the_filter_uses() {
    let filter = json!({
        "namespace": "shop",
        "tags": { "user": { "jwt": "sub" } },
        "limits": [{ "name": "user", "per": ["user"], "window": { "max": 5, "period": "1s" } }],
        "idempotency": [{ "name": "orders", "caller": ["user"] }],
    });
    let claims = json!({ "iss": weir_tests::jwt::ISSUER, "sub": "ann" });
    let sample = ["-H", "Idempotency-Key: k", "-d", r#"{"a": 1}"#, "--claims", &claims.to_string()];
    let explained = json_of(&weir(
        &[&["explain", "--json", "-", "http://shop.example/orders"][..], &sample].concat(),
        &filter.to_string(),
    ));
    assert_eq!(
        (&explained["tags"]["user"], &explained["limits"][0]["per"]),
        (&json!("ann"), &json!("user=ann"))
    );

    let stack = Setup::new(filter).postgres().envoy(|envoy| envoy.verify_jwts()).start().await;
    stack
        .post("/orders")
        .header("host", "shop.example")
        .key("k")
        .jwt(claims)
        .json(r#"{"a":1}"#)
        .await;
    let stored = stack
        .weir(&format!("key show {}", explained["idempotency"]["key"].as_str().unwrap()))
        .await;
    assert_eq!(stored["fingerprint"], explained["idempotency"]["fingerprint"]);
}

#[test]
fn the_checked_in_schema_is_the_generated_one() {
    let checked_in = fs::read(tools::repository().join("docs/weir.schema.json")).unwrap();
    assert!(weir(&["schema"], "").stdout == checked_in, "run: weir schema > docs/weir.schema.json");
}

/// A `json` block is a filter JSON, or some of its fields. Other JSON is fenced as `jsonc`.
#[test]
fn every_config_example_in_the_manual_is_valid() {
    let surroundings = json!({
        "namespace": "shop",
        "service": { "cluster": "weir" },
        "tags": { "user": { "jwt": "sub" }, "device": { "jwt": "d" }, "tenant": { "jwt": "t" }, "product": { "jwt": "p" } },
    });
    let pages =
        fs::read_dir(tools::repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut examples = 0;
    for page in pages
        .chain([tools::repository().join("README.md")])
        .filter(|page| page.extension().is_some_and(|e| e == "md"))
    {
        for block in fs::read_to_string(&page).unwrap().split("```json\n").skip(1) {
            let example = serde_json::from_str(block.split("```").next().unwrap())
                .unwrap_or_else(|error| panic!("{page:?}: {error}"));
            Policy::compile(with(surroundings.clone(), example).to_string().as_bytes())
                .unwrap_or_else(|error| panic!("{page:?}: {error}"));
            examples += 1;
        }
    }
    assert!(examples >= 5);
}

#[test]
fn every_command_has_help() {
    fn visit(path: &[&str]) -> usize {
        let output = weir(&[path, &["--help"]].concat(), "");
        let help = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.success() && !help.starts_with("Usage"),
            "{path:?} has no description"
        );
        let listed = help
            .split_once("Commands:\n")
            .map_or("", |(_, rest)| rest.split("\n\n").next().unwrap());
        let names = listed
            .lines()
            .filter_map(|line| line.split_whitespace().next())
            .filter(|name| *name != "help");
        1 + names.map(|name| visit(&[path, &[name]].concat())).sum::<usize>()
    }
    assert!(visit(&[]) > 25);
}

#[test]
fn explain_shows_each_kind_of_limit_and_mqtt_packets() {
    let explain = |filter: Value, words: &str| {
        let words = Vec::from_iter(["explain", "--json", "-"].into_iter().chain(words.split(' ')));
        json_of(&weir(&words, &filter.to_string()))["limits"].take()
    };
    let window = json!({ "max": 5, "period": "15m" });
    let http = json!({
        "namespace": "shop", "service": { "cluster": "weir" }, "tags": { "login": { "body": "/name" } },
        "limits": [
            { "name": "guesses", "per": ["login"], "window": window, "settle": { "statuses": [401, "5xx"] }, "ban": "1h" },
            { "name": "plan", "per": ["method", "path"], "quota": { "max": 9, "every": "month", "zone": "Asia/Shanghai" } },
            { "name": "busy", "concurrent": { "max": 3 }, "delay": "2s" },
        ],
    });
    let limits = explain(http, r#"/Login -d {"name":"Ann"}"#);
    let shown = ["/0/per", "/0/ban", "/1/per", "/2/delay"].map(|at| limits.pointer(at).unwrap());
    assert_eq!(shown, ["login=ann", "1h", "method=POST path=/login", "2s"]);
    assert_eq!(limits[0]["settle"], json!({ "statuses": ["401", "5xx"] }));
    assert!(limits[1]["quota"].as_str().unwrap().contains("Asia/Shanghai"), "{limits}");

    let limit =
        json!({ "name": "site", "per": ["client", "site"], "window": window, "cost": "bytes" });
    let mqtt = crate::mqtt::filter(json!({ "namespace": "shop", "limits": [limit] }));
    let limits = explain(mqtt.clone(), "--client-id d1 --publish sites/a/t -d 21.5");
    assert_eq!((&limits[0]["per"], &limits[0]["cost"]), (&json!("client=d1 site=a"), &json!(17)));
    assert_eq!(explain(mqtt, "--client-id d1 --connect"), json!([]));
}
