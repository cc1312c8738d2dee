//! Only the application's final word is stored.

use std::net::SocketAddr;

use tonic::Code;
use weir_tests::{
    Bootstrap, Envoy, Stack, Value, eventually, free_address, grpc, json, sleep_ms, tools,
};

use super::{detached, in_redis, on_both_stores, on_every_path, order};
use crate::{in_turn, limits::with};

const UNKNOWN: &str = "409 outcome_unknown";

#[tokio::test]
async fn a_redirect_that_keeps_the_method_releases_and_a_gateway_error_is_unknown_at_once() {
    on_every_path(json!({}), async |stack| {
        for (status, retry) in [
            ("307", "201"),
            ("308", "201"),
            ("303", "303 replayed"),
            ("502", UNKNOWN),
            ("503", UNKNOWN),
            ("504", UNKNOWN),
        ] {
            assert_eq!(
                order(stack, status).header("x-reply-status", status).await.outcome(),
                status
            );
            assert_eq!(order(stack, status).await.outcome(), retry);
        }
    })
    .await;
}

#[tokio::test]
async fn grpcs_unavailable_and_deadline_exceeded_are_never_replayed() {
    let stack = in_redis(json!({})).start().await;
    let client = grpc::Client::connect(stack.address).await;
    for (code, key) in [(Code::Unavailable, "a"), (Code::DeadlineExceeded, "b")] {
        let (failing, metadata) = (
            grpc::Order { code: code as i32, ..grpc::order(1, "") },
            [("x-user", "ann"), ("idempotency-key", key)],
        );
        assert_eq!(client.create(failing.clone(), &metadata).await.unwrap_err().code(), code);
        let retry = client.create(failing, &metadata).await.unwrap_err();
        assert_eq!(retry.code(), Code::FailedPrecondition);
    }
    assert_eq!(stack.app.runs(), 2);
}

#[tokio::test]
async fn an_internal_redirect_is_one_request_for_keys_and_limits() {
    for settings in [json!({}), detached()] {
        let limit = json!({ "name": "all", "window": { "max": 99, "period": "1h" } });
        let mut filter = super::rule(with(json!({ "store": "redis" }), settings));
        filter["limits"] = json!([limit]);
        let setup = weir_tests::Setup::new(with(
            filter,
            json!({ "limit_headers": "x-ratelimit", "leases": false }),
        ));
        let policy = json!({ "redirect_response_codes": [303, 307], "max_internal_redirects": 2 });
        let stack = setup
            .envoy(move |envoy| {
                envoy.edit_routes(|routes| {
                    routes[0]["route"]["internal_redirect_policy"] = policy.clone();
                });
            })
            .start()
            .await;
        // The path is the statuses to answer with, in turn.
        stack.app.handle(async |request| {
            let (status, rest) = request.path[1..].split_at(3);
            let reply = http::Response::builder().status(status);
            reply.header("location", format!("http://shop{rest}")).body("x".into()).unwrap()
        });
        let post = |path: &str| stack.post(path).header("x-user", "ann").key(path).json("{}");

        let first = post("/307/303/200").await;
        assert_eq!((first.status, first.header("x-ratelimit-remaining")), (200, Some("98")));
        assert_eq!(
            (post("/307/303/200").await.outcome().as_str(), stack.app.runs()),
            ("200 replayed", 3)
        );
        // After a 303 the request has run, whatever the next answer says.
        assert_eq!(post("/303/401").await.outcome(), "401");
        assert_eq!(
            (post("/303/401").await.outcome().as_str(), stack.app.runs()),
            ("401 replayed", 5)
        );

        let forged = stack.get("/200").header("x-envoy-original-url", "http://shop/").await;
        assert_eq!(forged.header("x-ratelimit-remaining"), Some("94"));
        assert_eq!(stack.envoy.stat("^http.weir_detached.downstream_rq_5xx$").await, 0);
    }
}

/// An Envoy with no Weir before a backend, which retries as Istio's sidecars do.
async fn sidecar(backend: SocketAddr, reports: bool) -> Envoy {
    let mut sidecar = Bootstrap::render(&json!({ "namespace": "a" }), backend, backend);
    sidecar.filters().remove(0);
    let retry = json!({ "retry_on": "reset-before-request", "num_retries": 2 });
    sidecar.edit_routes(|routes| routes[0]["route"]["retry_policy"] = retry.clone());
    if reports {
        let reporter = tools::weir().args(["render", "reporter", "--json"]).output().unwrap();
        sidecar.filters().insert(0, serde_json::from_slice(&reporter.stdout).unwrap());
    }
    Envoy::start(sidecar).await
}

async fn before(settings: Value, hosts: Vec<SocketAddr>) -> Stack {
    let setup = in_redis(settings).envoy(move |envoy| {
        envoy.add_cluster("backend", &hosts);
        envoy.edit_routes(|routes| {
            routes[0]["route"]["cluster"] = "backend".into();
            routes[0]["route"]["retry_policy"] = json!({ "retry_on": "connect-failure" });
        });
    });
    setup.start().await
}

#[tokio::test]
async fn a_second_envoys_503_is_unknown_unless_it_reports_that_nothing_was_sent() {
    let silent = sidecar(free_address(), false).await;
    let stack = before(json!({}), vec![silent.client.address]).await;
    assert_eq!(order(&stack, "k").await.status, 503);
    assert_eq!(order(&stack, "k").await.outcome(), UNKNOWN);

    let app = weir_tests::App::start().await;
    let (down, up) = (sidecar(free_address(), true).await, sidecar(app.address, true).await);
    for settings in [json!({}), detached()] {
        let settings = with(settings, json!({ "backend_reports": true }));
        let stack = before(settings.clone(), vec![down.client.address]).await;
        for response in in_turn(2, || order(&stack, "k")).await {
            assert_eq!(
                (response.outcome().as_str(), response.header("x-weir-report")),
                ("503", None)
            );
        }

        // The application did run this one, and relays what another service's sidecar said.
        let stack = before(settings, vec![up.client.address]).await;
        let relayed = order(&stack, "k").header("x-reply-status", "503");
        relayed.header("x-reply-header", "x-weir-report: 1 no_healthy_upstream").await;
        assert_eq!(order(&stack, "k").await.outcome(), UNKNOWN);
        assert_eq!(app.received().pop().unwrap().header("x-weir-report-wanted"), None);
        assert_eq!(stack.get("/").await.header("x-weir-report"), None);
    }
}

#[tokio::test]
async fn with_one_host_of_two_down_a_request_that_was_not_sent_goes_to_the_other() {
    for settings in [detached(), json!({ "route_retries": true })] {
        let app = weir_tests::App::start().await;
        let stack = before(settings.clone(), vec![free_address(), app.address]).await;
        let client = stack.keep_alive();
        for key in 0..10 {
            let response = order(&client, &key.to_string()).await;
            assert_eq!(response.outcome(), "201", "{settings} {response:?}");
        }
        let reset = order(&client, "reset").header("x-reply-reset", "true");
        assert_eq!(reset.await.status, 503);
        assert_eq!((order(&client, "reset").await.outcome().as_str(), app.runs()), (UNKNOWN, 11));
    }
}

#[tokio::test]
async fn a_running_claim_outlasts_its_ttl_and_a_lost_one_does_not() {
    on_both_stores(json!({ "ttl": "200ms", "deadline": "200ms", "wait": "1ms" }), &async |stack| {
        let slow = order(stack, "k").header("x-reply-when", "released").hang_up(async {
            stack.app.until_runs(1).await;
            sleep_ms(1000).await;
            assert_eq!(order(stack, "k").await.outcome(), UNKNOWN);
        });
        slow.await;
        eventually("it is forgotten", async || order(stack, "k").await.outcome() == "201").await;
    })
    .await;
}

#[tokio::test]
async fn a_detached_request_has_its_whole_timeout_and_a_clients_own_is_never_stored() {
    let stack = in_redis(detached())
        .envoy(|envoy| {
            let loopback = json!([{ "address_prefix": "127.0.0.0", "prefix_len": 8 }]);
            envoy.manager()["internal_address_config"] = json!({ "cidr_ranges": loopback });
        })
        .start()
        .await;
    let hasty = order(&stack, "hasty").header("x-envoy-upstream-rq-timeout-ms", "100");
    let hasty = hasty.header("x-envoy-upstream-rq-timeout-alt-response", "1");
    assert_eq!(hasty.header("x-reply-when", "released").await.status, 204);
    assert_eq!(order(&stack, "hasty").await.outcome(), UNKNOWN);

    assert_eq!(order(&stack, "slow").header("x-reply-after", "16000").await.outcome(), "201");
    assert_eq!(order(&stack, "slow").await.outcome(), "201 replayed");
}

#[tokio::test]
async fn a_detached_requests_internal_redirect_is_never_resent_and_skips_no_authorisation() {
    let setup = in_redis(detached()).envoy(|envoy| {
        envoy.verify_jwts();
        envoy.add_cluster("down", &[free_address()]);
        envoy.edit_routes(|routes| {
            routes[0]["route"]["internal_redirect_policy"] =
                json!({ "redirect_response_codes": [303] });
            routes[0]["request_headers_to_remove"] = json!(["x-envoy-original-url"]);
            routes
                .insert(0, json!({ "match": { "path": "/down" }, "route": { "cluster": "down" } }));
        });
    });
    let stack = setup.start().await;
    let to = |path: &str| {
        let location = format!("location: http://shop{path}");
        order(&stack, path).header("x-reply-status", "303").header("x-reply-header", location)
    };
    assert_eq!((to("/down").await.status, stack.app.runs()), (503, 1));
    assert_eq!(to("/down").await.outcome(), UNKNOWN);
    assert_eq!(
        (to("/denied").jwt(json!({ "sub": "ann" })).await.status, stack.app.runs()),
        (503, 2)
    );
}

#[tokio::test]
async fn a_route_that_hedges_sends_a_keyed_request_once() {
    let setup = in_redis(json!({ "route_retries": true })).envoy(|envoy| {
        envoy.edit_routes(|routes| {
            routes[0]["route"]["retry_policy"] =
                json!({ "retry_on": "connect-failure", "per_try_timeout": "0.2s" });
            routes[0]["route"]["hedge_policy"] = json!({ "hedge_on_per_try_timeout": true });
        });
    });
    let stack = setup.start().await;
    let slow = order(&stack, "k").header("x-reply-after", "1000");
    assert_eq!((slow.await.status, stack.app.runs()), (504, 1));
}
