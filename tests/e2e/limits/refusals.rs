//! Refusals in the user's own words.

use weir_tests::{Stack, json};

use super::{from, window, with};

#[tokio::test]
async fn a_refusal_takes_its_own_wording_over_the_general_one() {
    let stack = Stack::start(json!({
        "limits": [with(window("device", 1, "1h"), json!({ "on_missing": "refuse" }))],
        "refusals": {
            "allow_origins": ["https://app.example"],
            "*": { "headers": { "x-why": "{type}" }, "body": "Sorry: {type}" },
            "limit_exceeded": { "status": 503, "json": { "why": "{detail}", "wait": "{retry_after}" } },
        },
    }))
    .await;
    let missing = stack.get("/").header("origin", "https://other.example").await;
    assert_eq!((missing.status, &*missing.text()), (400, "Sorry: missing_tag"));
    assert_eq!(missing.header("access-control-allow-origin"), None);

    from(&stack, "d1").await;
    let refused = from(&stack, "d1").header("origin", "https://app.example").await;
    assert_eq!((refused.status, refused.header("x-why")), (503, Some("limit_exceeded")));
    assert_eq!(refused.header("content-type"), Some("application/json"));
    assert_eq!(refused.json()["wait"].to_string(), refused.header("retry-after").unwrap());
    assert_eq!(refused.json()["why"], "Limit exceeded: device.");
    assert_eq!(refused.header("access-control-allow-origin"), Some("https://app.example"));
    assert!(refused.header("access-control-expose-headers").unwrap().contains("retry-after"));
}
