//! A FastAPI shop with cookie log-in, called by Requests with a cookie jar for each user.

use std::{fs, net::SocketAddr};

use tempfile::TempDir;
use weir_tests::{Response, Setup, Stack, Value, json};

use super::{Application, python, response, run_client};
use crate::limits::with;

struct Shop {
    stack: Stack,
    application: Application,
}

impl Shop {
    async fn start(setup: Setup) -> Self {
        let application = Application::start("shop.py").await;
        Self { stack: application.behind(setup).await, application }
    }

    fn stranger(&self) -> Browser {
        Browser { envoy: self.stack.address, directory: TempDir::new().unwrap() }
    }

    async fn log_in(&self, user: &str) -> Browser {
        let browser = self.stranger();
        assert_eq!(browser.send("POST", &format!("/login/{user}"), json!({})).await.status, 200);
        browser
    }

    /// How often one of the application's handlers has run.
    async fn runs(&self, handler: &str) -> u64 {
        self.application.direct.get(&format!("/runs/{handler}")).await.json().as_u64().unwrap()
    }
}

struct Browser {
    envoy: SocketAddr,
    directory: TempDir,
}

impl Browser {
    /// `arguments` are those of Requests. Returns the last answer and the redirects before it.
    async fn follow(&self, method: &str, path: &str, arguments: Value) -> (Response, Value) {
        let target = json!({ "method": method, "url": format!("http://{}{path}", self.envoy) });
        let mut command = python("browser.py");
        command.arg(self.directory.path().join("jar")).arg(with(target, arguments).to_string());
        let printed = run_client(command).await;
        (response(&printed), printed["redirects"].clone())
    }

    async fn send(&self, method: &str, path: &str, arguments: Value) -> Response {
        self.follow(method, path, arguments).await.0
    }

    async fn get(&self, path: &str) -> Response {
        self.send("GET", path, json!({})).await
    }

    async fn order(&self, path: &str) -> Response {
        self.send("POST", path, keyed_order()).await
    }

    async fn get_new_analytics_cookie(&self) {
        let jar = || fs::read_to_string(self.directory.path().join("jar")).unwrap();
        let before = jar();
        self.send("POST", "/visits", json!({})).await;
        assert_ne!(jar(), before);
    }
}

fn keyed_order() -> Value {
    json!({ "headers": { "idempotency-key": "k" }, "json": { "item": 7 } })
}

fn session_tag() -> Value {
    json!({ "session": { "cookie": "session" } })
}

/// Runs a scenario with orders routed and with them detached. All users have one address, and so
/// are one caller: only their cookies tell them apart.
async fn routed_and_detached(tags: Value, settings: Value, scenario: impl AsyncFn(&Shop)) {
    let orders = json!({ "methods": ["POST"], "path": "/orders/**" });
    let routed =
        with(json!({ "name": "orders", "match": orders, "caller": ["address"] }), settings);
    let detached = with(routed.clone(), json!({ "detach": { "cluster": "weir-detached" } }));
    for (rule, is_detached) in [(routed, false), (detached, true)] {
        eprintln!("with {rule}");
        let filter = json!({ "tags": tags, "idempotency": [rule] });
        let shop = Shop::start(Setup::new(filter).postgres()).await;
        scenario(&shop).await;
        let callouts = shop.stack.envoy.stat("^cluster.weir-detached.upstream_rq_total$").await;
        assert_eq!(callouts > 0, is_detached);
    }
}

async fn shop_with_cache() -> Shop {
    let rule = |name: &str| {
        let path = format!("/{name}/{{id}}");
        json!({ "name": name, "match": { "path": path }, "id": "integer", "cache": { "ttl": "10m" } })
    };
    let setup = Setup::new(json!({ "lookups": [rule("carts"), rule("items")] }));
    // Each worker would miss once, to learn the middleware's `Vary`.
    Shop::start(setup.envoy(|envoy| envoy.workers = 1)).await
}

#[tokio::test]
async fn an_order_that_is_redirected_to_its_trailing_slash_runs_once_and_is_replayed() {
    routed_and_detached(json!({}), json!({}), async |shop| {
        let ann = shop.log_in("ann").await;
        let (first, redirects) = ann.follow("POST", "/orders", keyed_order()).await;
        assert_eq!(first.outcome(), "201");
        assert_eq!(redirects, json!([307]));
        assert_eq!(first.json()["user"], "ann");

        for path in ["/orders/", "/orders"] {
            let retry = ann.order(path).await;
            assert_eq!(retry.outcome(), "201 replayed", "{path}: {retry:?}");
            assert_eq!(retry.body, first.body);
        }
        assert_eq!(shop.runs("orders").await, 1);
    })
    .await;
}

#[tokio::test]
async fn a_key_that_is_sent_with_another_cookie_or_with_none_is_refused() {
    routed_and_detached(json!({}), json!({}), async |shop| {
        let ann = shop.log_in("ann").await;
        assert_eq!(ann.order("/orders").await.outcome(), "201");
        for other in [shop.log_in("bob").await, shop.stranger()] {
            for path in ["/orders/", "/orders"] {
                assert_eq!(other.order(path).await.outcome(), "403 other_credential", "{path}");
            }
        }
        assert_eq!(ann.order("/orders/").await.outcome(), "201 replayed");
        assert_eq!(shop.runs("orders").await, 1);
    })
    .await;
}

#[tokio::test]
async fn by_default_a_retry_must_repeat_every_cookie() {
    routed_and_detached(json!({}), json!({}), async |shop| {
        let ann = shop.log_in("ann").await;
        ann.get_new_analytics_cookie().await;
        assert_eq!(ann.order("/orders/").await.outcome(), "201");
        ann.get_new_analytics_cookie().await;
        assert_eq!(ann.order("/orders/").await.outcome(), "403 other_credential");
        assert_eq!(shop.runs("orders").await, 1);
    })
    .await;
}

#[tokio::test]
async fn with_the_session_as_the_credential_other_cookies_may_change() {
    routed_and_detached(session_tag(), json!({ "credential": ["session"] }), async |shop| {
        let ann = shop.log_in("ann").await;
        ann.get_new_analytics_cookie().await;
        let first = ann.order("/orders/").await;
        assert_eq!(first.outcome(), "201");

        ann.get_new_analytics_cookie().await;
        let retry = ann.order("/orders/").await;
        assert_eq!(retry.outcome(), "201 replayed");
        assert_eq!(retry.body, first.body);
        for other in [shop.log_in("bob").await, shop.stranger()] {
            assert_eq!(other.order("/orders/").await.outcome(), "403 other_credential");
        }
        assert_eq!(shop.runs("orders").await, 1);
    })
    .await;
}

#[tokio::test]
async fn a_gzip_answer_is_replayed_in_a_coding_that_the_retry_accepts() {
    routed_and_detached(json!({}), json!({}), async |shop| {
        let ann = shop.log_in("ann").await;
        // GZipMiddleware leaves short answers alone.
        let note = "Leave it at the door. ".repeat(100);
        let order = async |coding: &str| {
            let headers = json!({ "idempotency-key": "k", "accept-encoding": coding });
            let arguments = json!({ "headers": headers, "json": { "item": 7, "note": note } });
            ann.send("POST", "/orders/", arguments).await
        };
        let first = order("gzip").await;
        assert_eq!(first.outcome(), "201");
        assert_eq!(first.header("content-encoding"), Some("gzip"));
        assert_eq!(first.json()["note"], note);

        for (accepted, coding) in [("identity", None), ("gzip", Some("gzip"))] {
            let retry = order(accepted).await;
            assert_eq!(retry.outcome(), "201 replayed");
            assert_eq!(retry.header("content-encoding"), coding);
            assert_eq!(retry.body, first.body);
        }
        assert_eq!(shop.runs("orders").await, 1);
    })
    .await;
}

#[tokio::test]
async fn one_users_document_is_never_served_to_another_or_to_a_stranger() {
    let shop = shop_with_cache().await;
    let (ann, bob) = (shop.log_in("ann").await, shop.log_in("bob").await);
    for _ in 0..2 {
        assert_eq!(ann.get("/carts/1").await.json()["user"], "ann");
        assert_eq!(bob.get("/carts/1").await.json()["user"], "bob");
        assert_eq!(shop.stranger().get("/carts/1").await.status, 401);
    }
    assert_eq!(shop.runs("carts").await, 4);
    assert!(shop.stack.envoy.counter("lookup__carts__not_public").await > 0, "the rule applies");
}

#[tokio::test]
async fn a_public_document_is_cached_for_everybody_and_answers_a_matching_etag_with_304() {
    let shop = shop_with_cache().await;
    let (ann, bob) = (shop.log_in("ann").await, shop.log_in("bob").await);
    let first = ann.get("/items/7").await;
    assert_eq!(first.json(), json!({ "item": 7 }));
    for other in [&bob, &shop.stranger()] {
        assert_eq!(other.get("/items/7").await.body, first.body);
    }

    let if_none_match = async |etag: &str| {
        bob.send("GET", "/items/7", json!({ "headers": { "if-none-match": etag } })).await
    };
    let etag = first.header("etag").unwrap();
    let unchanged = if_none_match(etag).await;
    assert_eq!((unchanged.status, unchanged.header("etag")), (304, Some(etag)));
    let outdated = if_none_match("\"older\"").await;
    assert_eq!((outdated.status, outdated.body), (200, first.body));
    assert_eq!(shop.runs("items").await, 1);
}

#[tokio::test]
async fn preflights_are_not_charged_to_a_per_user_limit() {
    let limit = json!({
        "name": "user", "match": { "path": "/orders/**" }, "per": ["session"],
        "window": { "max": 2, "period": "1h" },
    });
    let shop = Shop::start(Setup::new(json!({ "tags": session_tag(), "limits": [limit] }))).await;
    let origin = "https://shop.example";
    // A browser sends no cookie with a preflight, so all users' would count against their address.
    let preflight = async || {
        let headers = json!({ "origin": origin, "access-control-request-method": "POST" });
        shop.stranger().send("OPTIONS", "/orders/", json!({ "headers": headers })).await
    };
    for user in ["ann", "bob"] {
        let browser = shop.log_in(user).await;
        for expected in ["201", "201", "429 limit_exceeded"] {
            let allowed = preflight().await;
            assert_eq!(allowed.outcome(), "200");
            assert_eq!(allowed.header("access-control-allow-origin"), Some(origin));
            assert_eq!(browser.order("/orders/").await.outcome(), expected);
        }
    }
    assert_eq!(shop.runs("orders").await, 4);
}
