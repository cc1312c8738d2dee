//! The `refusals` that docs/limits.md shows, under the SDKs that it names.

use std::fs;

use weir_tests::{Stack, Value, json, tools};

use super::{python, run_client};
use crate::limits::with;

#[tokio::test]
async fn stripes_and_openais_sdks_raise_their_own_rate_limit_errors() {
    let manual = fs::read_to_string(tools::repository().join("docs/limits.md")).unwrap();
    let example = manual.split("```json").find(|block| block.contains(r#""refusals""#)).unwrap();
    let example: Value = serde_json::from_str(example.split("```").next().unwrap()).unwrap();
    let limits = json!({ "limits": [{ "name": "all", "window": { "max": 1, "period": "1h" } }] });
    let stack = Stack::start(with(example, limits)).await;
    stack.get("/").await;

    let mut command = python("refused_sdks.py");
    command.arg(format!("http://{}", stack.address));
    let error = json!(["limit_exceeded", stack.get("/").await.json()["error"]["message"]]);
    assert_eq!(run_client(command).await, json!({ "stripe": error, "openai": error }));
}
