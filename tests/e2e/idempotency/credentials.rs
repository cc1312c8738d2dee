//! A replay needs the first request's credential, wherever it was.

use weir_tests::{Call, Setup, Stack, Value, json, tls};

use super::{in_redis, order, rule};
use crate::limits::with;

const REFUSED: &str = "403 other_credential";

fn with_tags(tags: Value, settings: Value) -> Setup {
    Setup::new(with(rule(with(json!({ "store": "redis" }), settings)), json!({ "tags": tags })))
}

#[tokio::test]
async fn another_credential_or_none_gets_403_and_nothing_runs() {
    let tags =
        json!({ "user": { "header": "x-user" }, "plan": { "header": "x-plan", "secret": true } });
    let stack = with_tags(tags, json!({})).envoy(|envoy| envoy.verify_jwts()).start().await;
    let post = |path: &str| stack.post(path).header("x-user", "ann");
    let in_header = |name: &'static str, start: &'static str| {
        move |who: &str| post("/").header(name, format!("{start}{who}"))
    };
    let places: [&dyn Fn(&str) -> Call; 9] = [
        &in_header("cookie", "sid="),
        &in_header("x-api-key", ""),
        &in_header("x-access-key", ""),
        &in_header("ocp-apim-subscription-key", ""),
        &in_header("x-plan", ""),
        &in_header("x-forwarded-email", ""),
        &|who| post(&format!("/?access_token={who}")),
        &|who| post("/").jwt(json!({ "sub": who })),
        &|who| post("/").jwt(json!({ "email": who })),
    ];
    for (case, as_user) in places.into_iter().enumerate() {
        let (key, runs) = (case.to_string(), stack.app.runs());
        assert_eq!(as_user("a").key(&key).await.outcome(), "201");
        assert_eq!(as_user("b").key(&key).await.outcome(), REFUSED, "case {case}");
        assert_eq!(post("/").key(&key).await.outcome(), REFUSED, "case {case}");
        let retry = as_user("a").header("user-agent", "2").header("x-retry-count", "1");
        assert_eq!(retry.key(&key).await.outcome(), "201 replayed", "case {case}");
        assert_eq!(stack.app.runs(), runs + 1);
    }
}

#[tokio::test]
async fn credential_names_what_to_bind_and_a_request_without_it_is_bound_as_usual() {
    let tags = json!({ "user": { "header": "x-user" }, "session": { "cookie": "sid" } });
    let stack = with_tags(tags, json!({ "credential": ["session"] })).start().await;
    let send = async |key, cookies| order(&stack, key).header("cookie", cookies).await.outcome();
    assert_eq!(send("k", "sid=A; _ga=1").await, "201");
    assert_eq!(send("k", "_ga=2; sid=A").await, "201 replayed");
    assert_eq!(send("k", "sid=B; _ga=1").await, REFUSED);
    assert_eq!(send("other", "login=A").await, "201");
    assert_eq!(send("other", "login=B").await, REFUSED);
}

#[tokio::test]
async fn users_behind_one_address_never_get_each_others_answer() {
    let stack = in_redis(json!({ "caller": ["address"], "key": "body" })).start().await;
    assert_eq!(stack.post("/").json("{}").await.outcome(), "201");
    assert_eq!(stack.post("/").json("{}").await.outcome(), "409 answer_not_stored");

    // A header that may be the same for everybody is bound, but proves nothing.
    for (name, start, retry) in [
        ("x-agent-key", "", "201 replayed"),
        ("x-agent-id", "", "409 answer_not_stored"),
        ("cookie", "consent=", "409 answer_not_stored"),
    ] {
        let call =
            |user| stack.post("/").header(name, format!("{start}{user}")).json(json!([name]));
        let by = async |user| call(user).await.outcome();
        assert_eq!([by("ann").await, by("bob").await, by("ann").await], ["201", REFUSED, retry]);
    }
}

#[tokio::test]
async fn a_claim_that_many_users_share_needs_the_first_subject() {
    let setup = with_tags(json!({ "user": { "jwt": "tenant" } }), json!({}));
    let stack = setup.envoy(|envoy| envoy.verify_jwts()).start().await;
    let by = async |user, id| {
        let claims = json!({ "tenant": "acme", "sub": user, "jti": id });
        stack.post("/").key("k").jwt(claims).await.outcome()
    };
    assert_eq!(
        [by("ann", "1").await, by("bob", "2").await, by("ann", "3").await],
        ["201", REFUSED, "201 replayed"]
    );
}

#[tokio::test]
async fn a_client_certificate_is_a_credential_and_a_gateways_proves_nothing() {
    let certificates = tls::Certificates::new(&["gateway", "cart"]).await;
    let socket = certificates.socket();
    let setup = in_redis(json!({})).envoy(move |envoy| {
        envoy.listeners()[0]["filter_chains"][0]["transport_socket"] = socket.clone();
        envoy.manager()["forward_client_cert_details"] = "FORWARD_ONLY".into();
    });
    let stack = setup.start().await;
    let send = async |client, key: &str, header| {
        let headers = ["x-user: ann", &format!("idempotency-key: {key}"), header];
        let response = certificates.post(stack.address, client, &headers).await;
        (response[9..12].to_owned(), response.contains("idempotent-replayed"))
    };
    let (ran, refused, replayed) =
        (("201".to_owned(), false), ("403".to_owned(), false), ("201".to_owned(), true));
    assert_eq!(send("cart", "1", "a: 1").await, ran);
    assert_eq!(send("gateway", "1", "a: 1").await, refused);
    assert_eq!(send("cart", "1", "a: 1").await, replayed);

    assert!(stack.reload(rule(json!({ "store": "redis", "caller": ["peer"] }))).await);
    let forwarded = ["Hash=1;URI=ann", "Hash=2;URI=bob", "Hash=3;URI=ann"];
    let forwarded = forwarded.map(|value| format!("x-forwarded-client-cert: {value}"));
    for (key, [ann, bob, ann_again]) in [
        ("2", ["cookie: sid=A", "cookie: sid=B", "cookie: sid=A"]),
        ("3", forwarded.each_ref().map(String::as_str)),
    ] {
        assert_eq!(send("gateway", key, ann).await, ran);
        assert_eq!(send("gateway", key, bob).await, refused);
        assert_eq!(send("gateway", key, ann_again).await, replayed);
    }
}

#[tokio::test]
async fn no_secret_reaches_the_ledgers_note() {
    let tags =
        json!({ "user": { "header": "x-subscription" }, "hook": { "path": "/hooks/{token}" } });
    let stack = Stack::with_postgres(with(rule(json!({})), json!({ "tags": tags }))).await;
    for path in ["/hooks/hunter2", "/a;jsessionid=hunter2?key=hunter2"] {
        stack.post(path).header("x-subscription", "hunter2").key(&path[..2]).await;
    }
    let listed = stack.weir("key list").await;
    assert_eq!(listed.as_array().unwrap().len(), 2);
    assert!(!listed.to_string().contains("hunter2"), "{listed}");
}

#[tokio::test]
async fn a_log_in_of_which_only_metadata_is_left_is_bound() {
    let script = "function envoy_on_request(h)
        for _, key in ipairs({'who', 'user_id'}) do
          local value = h:headers():get('x-as-' .. key:sub(1, 3))
          if value then h:streamInfo():dynamicMetadata():set('authz', key, value) end
          h:headers():remove('x-as-' .. key:sub(1, 3))
        end
      end";
    let tags = json!({ "user": { "header": "x-user" }, "who": { "metadata": ["authz", "who"], "forward": "x-who" } });
    let setup = with_tags(tags, json!({})).envoy(move |envoy| {
        let code = json!({ "default_source_code": { "inline_string": script } });
        envoy.filters().insert(0, weir_tests::http_filter("lua.v3.Lua", code));
    });
    let stack = setup.start().await;
    for header in ["x-as-who", "x-as-use"] {
        let by = async |user| order(&stack, header).header(header, user).await.outcome();
        assert_eq!(
            [by("ann").await, by("bob").await, by("ann").await],
            ["201", REFUSED, "201 replayed"]
        );
    }
}

#[tokio::test]
async fn credentials_that_cannot_be_read_are_not_all_the_same() {
    let tags = json!({ "user": { "header": "x-user" }, "token": { "header": "authorization" } });
    let stack = with_tags(tags, json!({ "credential": ["token"] })).start().await;
    let with = async |token| order(&stack, "k").header("authorization", token).await.outcome();
    assert_eq!([with("Bearer a, Bearer a").await, with("Bearer x y").await], ["201", REFUSED]);
}

#[tokio::test]
async fn a_token_of_which_only_a_header_is_left_is_bound_whatever_its_name() {
    let to_header = json!({ "claim_to_headers": [{ "header_name": "x-h", "claim_name": "sub" }] });
    for trace in [to_header, json!({ "forward_payload_header": "x-p" })] {
        let setup = in_redis(json!({})).envoy(move |envoy| {
            envoy.verify_jwts();
            let provider = &mut envoy.filters()[0]["typed_config"]["providers"]["main"];
            provider.as_object_mut().unwrap().remove("payload_in_metadata");
            *provider = with(provider.clone(), trace.clone());
        });
        let stack = setup.start().await;
        let by = async |user, own| {
            let call = order(&stack, "k").header("x-own", own);
            call.jwt(json!({ "sub": user })).await.outcome()
        };
        assert_eq!(
            [by("ann", "1").await, by("bob", "1").await, by("ann", "2").await],
            ["201", REFUSED, "201 replayed"]
        );
    }
}
