//! Limits per method, per path and per field of the body.

use weir_tests::{Stack, eventually, json};

use super::{window, with};

#[tokio::test]
async fn each_method_and_path_has_a_count_however_it_is_spelled() {
    let settings = json!({ "per": ["method", "path"], "match": { "path": ["/a/**", "/b"] } });
    let stack = Stack::start(json!({ "limits": [with(window("route", 1, "1h"), settings)] })).await;
    let calls = [
        ("GET", "/a/1", 200),
        ("GET", "/A/%31?x", 429),
        ("GET", "/a/./1", 400),
        ("GET", "/a//1/", 429),
        ("GET", "/a/2", 200),
        ("PUT", "/a/1", 200),
        ("GET", "/b", 200),
        ("GET", "/b", 429),
        ("GET", "/c", 200),
        ("GET", "/c", 200),
    ];
    for (method, path, status) in calls {
        assert_eq!(stack.call(method, path).await.status, status, "{method} {path}");
    }
}

#[tokio::test]
async fn no_shape_or_size_of_body_buys_a_new_count() {
    let stack = Stack::start(json!({
        "tags": { "login": { "body": "/username", "max_body": "1KB" } },
        "limits": [with(window("logins", 1, "1h"), json!({ "per": ["login"] }))],
    }))
    .await;
    let first = r#"{"password":"x","username":"ann"}"#;
    assert_eq!(stack.post("/").json(first).await.status, 201);
    assert_eq!(stack.app.received()[0].body, first);

    let (json, form) = ("application/json", "application/x-www-form-urlencoded");
    let padded = json!({ "pad": "x".repeat(2000), "username": "ann" }).to_string();
    let parts = "multipart/form-data; boundary=b";
    let part = |head| format!("--b\r\ncontent-disposition: form-data; {head}\r\n\r\nann\r\n--b--");
    let bodies = [
        (json, r#"{"\u0075sername":" Ann"}"#, 429),
        ("text/plain", first, 429),
        (form, "password=x&username=%61nn", 429),
        (json, r#"{"username":"new","username":"ann"}"#, 400),
        (json, &padded, 413),
        ("application/x-www-form-urlencoded; charset=utf-7", "+AHU-sername=ann", 400),
        (parts, &part(r#"name="username""#), 429),
        (parts, &part(r#"x="a; name=b"; name="username""#), 400),
        (parts, &part(r#"name="x"; name="username""#), 400),
        (parts, &part("name*=UTF-8''username"), 400),
        (parts, &part(r#"name="user\name""#), 400),
        (parts, &part("name=username\r\ncontent-transfer-encoding: base64"), 400),
        (form, "username=bob", 201),
    ];
    for (content_type, body, status) in bodies {
        let call = stack.post("/").header("content-type", content_type).body(body.to_owned());
        assert_eq!(call.await.status, status, "{body}");
    }
    assert_eq!(stack.post("/?username=new").json("{}").await.status, 400);

    let is_known = async || stack.weir("limit list").await.to_string().contains("logins");
    eventually("the limit is known", is_known).await;
    stack.weir("limit set logins login=Eve --max 0").await;
    assert_eq!(stack.post("/").json(json!({ "username": "EVE" })).await.status, 429);
}
