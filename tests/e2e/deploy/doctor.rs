//! `weir doctor`, against real proxies and stores.

use weir_tests::*;

use super::{items, read_yaml, weir};

/// Each finding that is not `ok`, as its level and check.
pub async fn faults(arguments: &str) -> Vec<String> {
    let output = weir(&format!("doctor --json {arguments}")).await;
    let findings: Value = serde_json::from_slice(&output.stdout).unwrap();
    println!("{findings:#}");
    assert_eq!(output.status.success(), items(&findings).all(|it| it["level"] != "problem"));
    let faults = items(&findings).filter(|it| it["level"] != "ok");
    faults.map(|it| ["level", "check"].map(|field| it[field].as_str().unwrap()).join(" ")).collect()
}

#[tokio::test]
async fn the_demo_is_sound_until_its_stores_are_not() {
    let mut filter = read_yaml("envoy/weir.json");
    filter["service"]["timeout"] = "10s".into();
    let stack = Stack::with_postgres(filter).await;
    let (envoy, redis, postgres) =
        (stack.envoy.admin.address, stack.redis.url(), stack.postgres().url());
    let all = format!("--envoy {envoy} --redis {redis} --postgres {postgres}");
    stack.weir("key list").await;
    assert_eq!(faults(&all).await, ["problem bloom"]);
    stack.postgres().run("create database empty").await;
    let empty = format!("--envoy {envoy} --postgres {}", stack.postgres().url_of("empty"));
    assert_eq!(faults(&empty).await, ["problem schema"]);

    stack.postgres().run("create table items (id bigint primary key)").await;
    stack.weir("bloom attach items --table items").await;
    assert_eq!(faults(&all).await, [""; 0]);

    let evict = ["config", "set", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"];
    stack.redis.run::<()>(&evict).await;
    assert_eq!(faults(&all).await, ["problem redis"]);

    stack.envoy.process.kill();
    stack.redis.process.kill();
    stack.postgres().process.kill();
    assert_eq!(faults(&all).await, ["problem envoy", "problem redis", "problem postgres"]);
}

#[tokio::test]
async fn every_mistake_in_a_hand_written_envoy_is_named() {
    let setup = Setup::new(json!({
        "tags": { "user": { "jwt": "sub" } },
        "limits": [{ "name": "each", "per": ["user"], "window": { "max": 5, "period": "1s" } }],
        "idempotency": [{ "name": "all", "caller": ["user"], "detach": { "cluster": "detached" } }],
        "grpc_replay": true,
    }));
    let setup = setup.envoy(|envoy| {
        let plugin = envoy.plugin().as_object_mut().unwrap();
        plugin.remove("allow_on_headers_stop_iteration");
        plugin.remove("failure_policy");
        plugin["vm_config"].as_object_mut().unwrap().remove("environment_variables");
        envoy.edit_routes(|routes| drop(routes.remove(0)));
        envoy.clusters().truncate(2);
        let mut straight = envoy.clusters()[0].clone();
        straight["name"] = "detached".into();
        envoy.clusters().push(straight);
        envoy.filters().insert(1, jwt::filter());
        envoy.manager()["use_remote_address"] = false.into();
        envoy.manager()["stream_idle_timeout"] = "0s".into();
    });
    let stack = setup.start().await;
    assert_eq!(
        faults(&format!("--envoy {}", stack.envoy.admin.address)).await,
        [
            "problem flag",
            "warning failure_policy",
            "problem service",
            "warning token",
            "problem idle_timeout",
            "problem detach",
            "problem grpc_replay",
            "problem authn",
            "problem authz",
            "warning address",
            "problem callouts",
        ]
    );
}

#[tokio::test]
async fn a_missing_token_and_routes_that_have_drifted_apart_are_named() {
    let setup = Setup::new(json!({
        "idempotency": [{ "name": "all", "caller": ["user"], "detach": { "cluster": "detached" } }],
    }));
    let setup = setup.service(&["--token=shop=not-given-to-the-filter"]).envoy(|envoy| {
        let route = &mut envoy.manager()["route_config"]["virtual_hosts"][0]["routes"][0];
        route["route"]["prefix_rewrite"] = "/v2/".into();
    });
    let stack = setup.start().await;
    assert_eq!(stack.post("/").header("x-user", "ann").key("k").await.status, 503);
    stack.envoy.counts("callout__claims__failed", 1).await;
    let found = faults(&format!("--envoy {}", stack.envoy.admin.address)).await;
    assert_eq!(found, ["problem detach", "problem callouts"]);
}

#[tokio::test]
async fn a_module_that_istio_could_not_fetch_is_named() {
    let setup = Setup::new(json!({})).envoy(|envoy| {
        let denial = json!({
            "@type": "type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC",
            "rules": {},
            "rules_stat_prefix": "wasm-default-deny",
        });
        envoy.filters()[0] = json!({ "name": "weir-shop", "typed_config": denial });
    });
    let stack = setup.start().await;
    let found = faults(&format!("--envoy {}", stack.envoy.admin.address)).await;
    assert_eq!(found, ["problem module", "problem filter"]);
}

#[tokio::test]
async fn what_a_detached_request_lacks_and_unsafe_retries_are_named() {
    let rule = json!({ "name": "all", "caller": ["user"], "detach": { "cluster": "detached" }, "route_retries": true });
    let cache = json!({ "name": "items", "match": { "path": "/{id}" }, "id": "text", "cache": { "ttl": "1m" } });
    for (format, expected) in [
        ("%FILTER_STATE(user:PLAIN)%", "problem detach"),
        ("%START_TIME(%Y-%m)% %DOWNSTREAM_PEER_URI_SAN% %REQ(a)%", "warning detach"),
    ] {
        let setup = Setup::new(json!({ "idempotency": [rule], "lookups": [cache] })).envoy(move |envoy| {
            envoy.edit_routes(|routes| {
                routes[0] = json!({
                    "match": { "prefix": "/" },
                    "route": { "cluster": "application", "retry_policy": { "retry_on": "connect-failure,5xx" } },
                    "request_headers_to_add": [{ "header": { "key": "x-user", "value": format } }],
                });
            });
        });
        let stack = setup.postgres().start().await;
        let found = faults(&format!("--envoy {}", stack.envoy.admin.address)).await;
        assert_eq!(found, [expected, "problem retries", "warning route_names"]);
    }
}

#[tokio::test]
async fn a_token_that_leaves_no_trace_and_a_redirect_past_authentication_are_named() {
    let rule = json!({ "name": "all", "caller": ["user"], "detach": { "cluster": "detached" } });
    let setup = Setup::new(json!({ "idempotency": [rule] })).envoy(|envoy| {
        envoy.verify_jwts();
        let provider = &mut envoy.filters()[0]["typed_config"]["providers"]["main"];
        provider.as_object_mut().unwrap().remove("payload_in_metadata");
        envoy.edit_routes(|routes| routes[0]["route"]["internal_redirect_policy"] = json!({}));
    });
    let stack = setup.postgres().start().await;
    let found = faults(&format!("--envoy {}", stack.envoy.admin.address)).await;
    assert_eq!(found, ["problem detach", "problem credential"]);
}

#[tokio::test]
async fn replicas_with_no_health_check_are_named() {
    let setup = Setup::new(json!({})).replicas(2).envoy(|envoy| {
        envoy.cluster("weir").as_object_mut().unwrap().remove("health_checks").unwrap();
    });
    let stack = setup.postgres().start().await;
    let found = faults(&format!("--envoy {}", stack.envoy.admin.address)).await;
    assert_eq!(found, ["warning ejection"]);
}

#[tokio::test]
async fn a_wrong_port_or_token_is_named_before_any_traffic() {
    let stack =
        Setup::new(json!({})).service(&["--token=shop=not-given-to-the-filter"]).start().await;
    let filter = json!({ "namespace": "shop", "service": { "cluster": "weir" } });
    for service in [free_address(), stack.app.address, stack.service.address] {
        let envoy = Envoy::start(Bootstrap::render(&filter, stack.app.address, service)).await;
        assert_eq!(faults(&format!("--envoy {}", envoy.admin.address)).await, ["problem callouts"]);
    }
}

#[tokio::test]
async fn a_small_buffer_a_bypass_a_late_filter_and_mirroring_are_named() {
    let rule = json!({ "name": "all", "caller": ["user"], "max_body": "2MB", "detach": { "cluster": "detached" } });
    let setup = Setup::new(json!({ "idempotency": [rule] })).envoy(|envoy| {
        envoy.listeners()[0]["per_connection_buffer_limit_bytes"] = 32768.into();
        envoy.manager()["upgrade_configs"][0]["filters"] = json!([envoy.filters().last()]);
        envoy.filters().insert(1, http_filter("cors.v3.Cors", json!({})));
        envoy.edit_routes(|routes| {
            routes[0]["route"]["request_mirror_policies"] = json!([{ "cluster": "application" }]);
        });
    });
    let stack = setup.postgres().start().await;
    let found = faults(&format!("--envoy {}", stack.envoy.admin.address)).await;
    assert_eq!(
        found,
        ["problem buffer", "problem upgrades", "problem detach", "problem mirroring"]
    );
}

#[tokio::test]
async fn a_disabled_filter_and_a_service_that_lacks_a_store_or_has_died_are_named() {
    let setup = Setup::new(json!({ "idempotency": [{ "name": "all", "caller": ["user"] }] })).envoy(|envoy| {
        let off = json!({ "@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "disabled": true });
        envoy.edit_routes(|routes| routes[1]["typed_per_filter_config"] = json!({ "weir": off }));
    });
    let stack = setup.start().await;
    let arguments = format!("--envoy {}", stack.envoy.admin.address);
    assert_eq!(faults(&arguments).await, ["warning disabled", "problem service"]);
    stack.service.process.kill();
    let said = weir(&format!("doctor {arguments}")).await.stdout;
    assert!(String::from_utf8_lossy(&said).contains("refuses connections"));
}
