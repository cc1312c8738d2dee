//! Wrong filter JSON is refused with its path and what was expected.

use serde_json::{Value, json};
use weir_core::config::Policy;

fn valid() -> Value {
    json!({
        "namespace": "shop",
        "service": { "cluster": "weir" },
        "tags": { "user": { "jwt": "sub" } },
        "limits": [
            { "name": "a", "match": { "path": "/a", "except": [{}] }, "cell": { "rate": 5, "period": "1s" } },
            { "name": "b", "window": { "max": 5, "period": "1s" }, "replaces": ["a"] },
        ],
        "idempotency": [{ "name": "a", "caller": ["user"] }],
        "lookups": [{ "name": "a", "match": { "path": "/{id}" }, "id": "integer", "bloom": "a", "cache_missing": "1m" }],
    })
}

#[test]
fn each_mistake_is_named_with_its_path() {
    Policy::compile(valid().to_string().as_bytes()).unwrap();
    for (pointer, value, expected) in [
        ("/namespace", json!("my shop"), "namespace: expected a name"),
        ("/limit", json!([]), "limit: unknown field `limit`, expected one of"),
        (
            "/service/timeout",
            json!(250),
            "service.timeout: invalid type: integer `250`, expected a string",
        ),
        ("/service", json!(null), "lookups[0]: expected a top-level `service`"),
        ("/tags/user/header", json!("x"), "tags.user: expected exactly one of"),
        ("/tags/line", json!({ "registry": "line" }), "tags.line: expected a top-level `registry`"),
        ("/tags/address", json!({ "header": "x-real-ip" }), "tags.address: expected another name"),
        (
            "/limits/0/cell/rate",
            json!(0),
            "limits[0].cell.rate: invalid value: integer `0`, expected a nonzero",
        ),
        ("/limits/0/cell/rate", json!(i64::MAX), "limits[0].cell.rate: invalid value"),
        (
            "/limits/0/cell/period",
            json!("0s"),
            "limits[0].cell.period: expected a time from \"1ms\"",
        ),
        (
            "/limits/0/cell",
            json!({ "rate": 4_294_967_291_u32, "period": "366d" }),
            "limits[0]: expected a cell that can be counted exactly",
        ),
        ("/limits/0/cost", json!(-1), "limits[0].cost: expected a whole number"),
        ("/limits/0/enforce", json!("101%"), "limits[0].enforce: expected a percentage"),
        (
            "/limits/0/per",
            json!(["devcie"]),
            "limits[0].per: expected a tag that is declared in `tags`, found `devcie`",
        ),
        ("/limits/0/replaces", json!(["b"]), "limits[0].replaces: expected no circle"),
        ("/limits/0/match/path", json!("/a/**/b"), "limits[0].match.path: expected `*`"),
        (
            "/limits/0/match/host",
            json!("shop:80"),
            "limits[0].match.host: expected a host without a port",
        ),
        (
            "/limits/0/match/except/0/paht",
            json!("/"),
            "limits[0].match.except[0].paht: unknown field",
        ),
        (
            "/limits/0/match/tags",
            json!({ "address": "10.0.0.0/88" }),
            "limits[0].match.tags.address: expected a range",
        ),
        (
            "/limits/0/match/except/0/tags",
            json!({ "address": "10.0.0/8" }),
            "limits[0].match: expected an address or a range",
        ),
        ("/registry", json!({ "client": "user" }), "tags.user: expected `issuer` beside `jwt`"),
        ("/tags/plan", json!({ "metadata": ["a"] }), "tags.plan: expected `metadata` to be"),
        ("/ipv6_prefix", json!(129), "ipv6_prefix: expected 1 to 128"),
        ("/idempotency/0/credential", json!(["sid"]), "idempotency[0].credential: expected a tag"),
        ("/limits/1/name", json!("a"), "limits[1].name: expected a name of its own"),
        ("/limits/1/window/max", json!(10_001), "limits[1]: expected a window of at most 10000"),
        ("/idempotency/0/caller", json!([]), "idempotency[0].caller: expected at least one tag"),
        ("/idempotency/0/max_body", json!("17MB"), "idempotency[0].max_body: expected at most"),
        (
            "/idempotency/0/release_on",
            json!([200]),
            "idempotency[0].release_on: expected HTTP statuses",
        ),
        (
            "/idempotency/0/key",
            json!({ "fields": ["id"] }),
            "idempotency[0].key.fields[0]: expected a pointer",
        ),
        (
            "/lookups/0/match/path",
            json!("/{item}"),
            "lookups[0].match.path: expected a path with the parameter {id}",
        ),
        ("/lookups/0/bloom", json!(null), "lookups[0].cache_missing: expected `bloom` beside it"),
    ] {
        let (mut config, (parent, field)) = (valid(), pointer.rsplit_once('/').unwrap());
        config.pointer_mut(parent).unwrap()[field] = value;
        let error = Policy::compile(config.to_string().as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{pointer}: {error}");
    }
}

#[test]
fn broken_json_is_refused_with_its_line() {
    for json in ["", "{\n\"namespace\": \"a\",\n}", "{\"namespace\": \"a\"} {}", "// note\n{}"] {
        assert!(
            Policy::compile(json.as_bytes()).unwrap_err().to_string().contains(" at line "),
            "{json}"
        );
    }
}

#[test]
fn advice_names_a_forgeable_caller_and_a_cache_that_may_keep_nothing() {
    let mut config = valid();
    config["tags"]["name"] = json!({ "header": "x-name" });
    let rule = |caller| json!({ "name": caller, "caller": [caller], "detach": { "cluster": "a" } });
    config["idempotency"] = json!([rule("user"), rule("name"), rule("address")]);
    config["lookups"][0]["cache"] = json!({ "ttl": "1m" });
    let advice = Policy::compile(config.to_string().as_bytes()).unwrap().advice();
    let paths: Vec<_> = advice.iter().map(|text| text.split(':').next().unwrap()).collect();
    assert_eq!(paths, ["idempotency[1].caller", "idempotency[2].caller", "lookups[0]"]);
}

#[test]
fn each_mistake_in_a_limit_or_a_refusal_is_named() {
    let hourly = json!({ "max": 5, "every": "hour" });
    let window = json!({ "max": 5, "period": "1s" });
    let slots = json!({ "max": 5 });
    for (limit, top, expected) in [
        (
            json!({ "quota": hourly }),
            json!({ "service": null }),
            "limits[0].quota: expected a top-level `service`",
        ),
        (
            json!({ "quota": { "max": 5, "every": "year" } }),
            json!({}),
            "limits[0].quota.every: unknown variant",
        ),
        (
            json!({ "quota": { "max": 5, "every": "day", "zone": "Asia/Peking" } }),
            json!({}),
            "zone",
        ),
        (json!({ "quota": { "max": 1_u64 << 54, "every": "day" } }), json!({}), "limits[0]"),
        (
            json!({ "quota": hourly, "delay": "1s" }),
            json!({}),
            "limits[0].delay: expected none on a `quota`",
        ),
        (
            json!({ "quota": hourly, "window": window }),
            json!({}),
            "limits[0]: expected exactly one of",
        ),
        (
            json!({ "window": window, "delay": "2m" }),
            json!({}),
            "limits[0].delay: expected at most",
        ),
        (
            json!({ "concurrent": slots, "settle": { "statuses": [401] } }),
            json!({}),
            "limits[0].settle: expected none",
        ),
        (
            json!({ "window": window, "settle": { "header": "a", "json": "/a" } }),
            json!({}),
            "limits[0].settle",
        ),
        (
            json!({ "window": window, "settle": { "statuses": [99] } }),
            json!({}),
            "limits[0].settle: expected `statuses`",
        ),
        (
            json!({ "window": window, "cost": "bytes" }),
            json!({}),
            "limits[0].cost: expected \"bytes\" only with",
        ),
        (
            json!({ "window": window, "match": { "path": "/a" } }),
            json!({ "protocol": "mqtt" }),
            "limits[0].match: expected no `path`",
        ),
        (
            json!({ "window": window, "match": { "mqtt": { "topic": "a/#/b" } } }),
            json!({}),
            "limits[0].match.mqtt.topic",
        ),
        (json!({ "window": window }), json!({ "refusals": { "too_many": {} } }), "too_many"),
        (
            json!({ "window": window }),
            json!({ "refusals": { "*": { "body": "a", "json": {} } } }),
            "refusals",
        ),
        (
            json!({ "window": window }),
            json!({ "tags": { "a": { "body": "name" } } }),
            "tags.a.body",
        ),
    ] {
        let mut config =
            json!({ "namespace": "shop", "service": { "cluster": "weir" }, "limits": [limit] });
        config["limits"][0]["name"] = "a".into();
        config.as_object_mut().unwrap().extend(top.as_object().unwrap().clone());
        let error = Policy::compile(config.to_string().as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{config}: {error}");
    }
}
