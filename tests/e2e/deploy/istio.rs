//! The checked-in EnvoyFilters, in real Envoy behind `jwt_authn` and `rbac`.

use weir_tests::*;

use super::{
    doctor::faults,
    mesh::{Mesh, Role, TUNNEL_PEER},
    weir,
};

fn post(mesh: &Mesh, path: &str, user: &str) -> Call {
    mesh.client.post(path).jwt(json!({ "sub": user })).json(r#"{"item":7}"#)
}

fn order(mesh: &Mesh, key: &str) -> Call {
    post(mesh, "/orders", "ann").key(key)
}

async fn a_client_that_hung_up_gets_the_real_answer(mesh: &Mesh) {
    let run = mesh.app.runs() + 1;
    let slow = || order(mesh, "hung-up").header("x-reply-when", "released");
    slow().hang_up(mesh.app.until_runs(run)).await;
    let left = async || mesh.envoy.stat("^http\\.mesh\\.downstream_rq_active$").await == 0;
    eventually("Envoy has seen the client leave", left).await;
    mesh.app.release();

    eventually("the answer is stored", async || slow().await.status != 409).await;
    let retry = slow().await;
    assert_eq!((retry.outcome().as_str(), retry.json()), ("201 replayed", json!({ "run": run })));
    assert_eq!(retry.header("x-weir-outcome"), None);
    assert_eq!(mesh.app.runs(), run);
}

async fn the_application_sees_the_same_request_as_without_detach(mesh: &Mesh) {
    let mut seen = Vec::new();
    for path in ["/unguarded?a=1", "/orders?a=1"] {
        let call = post(mesh, path, "ann").key("same").body(vec![0xfe; 300_000]);
        let call = call.header("x-forwarded-for", "203.0.113.9").header("x-twice", "1");
        let call = call.header("x-twice", "2").header("x-forwarded-client-cert", "URI=spiffe://a");
        assert_eq!(call.header("x-envoy-internal", "true").await.outcome(), "201");

        let mut received = mesh.app.received().pop().unwrap();
        assert_eq!(received.path, path);
        assert_eq!(received.header("x-envoy-internal"), None);
        assert!(received.headers.remove("x-request-id").is_some());
        seen.push(received);
    }
    assert_eq!(seen[0].headers, seen[1].headers);
    assert!(seen[0].body == seen[1].body);
}

async fn a_client_cannot_choose_the_destination(mesh: &Mesh) {
    let (elsewhere, header) = (App::start().await, "x-envoy-original-dst-host");
    let address = elsewhere.address.to_string();
    let steered = order(mesh, "steered").header(header, &address).header(header, &address).await;
    assert_eq!(steered.outcome(), "201");
    assert_eq!(mesh.app.received().pop().unwrap().header(header), None);
    assert_eq!(post(mesh, "/unguarded", "ann").header(header, &address).await.outcome(), "201");
    assert_eq!(elsewhere.runs(), 0);
}

async fn only_the_applications_own_answers_are_stored(mesh: &Mesh) {
    let before = mesh.app.runs();
    // Neither the route's retry policy, nor the client, nor the answer can make it run again.
    let failing = || {
        let call = order(mesh, "failing").header("x-reply-status", "500");
        let call = call.header("x-envoy-retry-on", "5xx").header("x-envoy-max-retries", "3");
        call.header("x-reply-header", "x-weir-outcome: 0 no_healthy_upstream")
    };
    assert_eq!(failing().await.outcome(), "500");
    eventually("it is replayed", async || failing().await.outcome() == "500 replayed").await;

    let reset = || order(mesh, "reset").header("x-reply-reset", "true");
    assert_eq!(reset().await.outcome(), "503");
    assert_eq!(reset().await.status, 409);
    assert_eq!(mesh.app.runs(), before + 2);
}

async fn authentication_and_authorisation_come_first(mesh: &Mesh) {
    let first = order(mesh, "private").await;
    assert_eq!(order(mesh, "private").header("x-banned", "yes").await.outcome(), "403");
    assert_eq!(mesh.client.post("/orders").key("private").await.outcome(), "400 missing_tag");
    let other = post(mesh, "/orders", "bob").key("private").await;
    assert_eq!(other.outcome(), "201");
    assert_ne!(other.body, first.body);

    let mut statuses = Vec::new();
    for _ in 0..6 {
        assert_eq!(post(mesh, "/v1/readings", "ann").header("x-banned", "yes").await.status, 403);
        statuses.push(post(mesh, "/v1/readings", "ann").await.status);
    }
    assert_eq!(statuses, [201, 201, 201, 201, 201, 429]);
}

async fn grpc_is_replayed_through_the_service(mesh: &Mesh) {
    let client = grpc::Client::connect(mesh.client.address).await;
    let bearer = format!("Bearer {}", jwt::token(json!({ "sub": "ann" })));
    let metadata = [("authorization", &*bearer), ("idempotency-key", "grpc")];
    let first = client.create(grpc::order(1, "tea"), &metadata).await.unwrap();
    let again = client.create(grpc::order(1, "tea"), &metadata).await.unwrap();
    assert_eq!(again.metadata().get("idempotent-replayed").unwrap(), "true");
    assert_eq!(again.get_ref(), first.get_ref());
}

async fn a_frozen_replica_is_ejected_and_taken_back(mesh: &Mesh) {
    let healthy = async || mesh.envoy.stat("^cluster.*weir-system.*membership_healthy$").await;
    eventually("it passes the check", async || healthy().await == 1).await;
    mesh.service.process.freeze();
    eventually("it is ejected", async || healthy().await == 0).await;
    mesh.service.process.thaw();
    eventually("it is taken back", async || healthy().await == 1).await;
}

/// Until `terminationDrainDuration` is over, this call is all that Istio's agent does to Envoy.
async fn a_draining_proxy_stores_the_answer_of_a_client_that_has_left(mesh: &Mesh) {
    let run = mesh.app.runs() + 1;
    let slow = || order(mesh, "draining").header("x-reply-after", "1500");
    slow().hang_up(mesh.app.until_runs(run)).await;
    let drain = mesh.envoy.admin.post("/drain_listeners?inboundonly&graceful&skip_exit");
    assert_eq!(drain.await.status, 200);
    eventually("the answer is stored", async || slow().await.status != 409).await;
    assert_eq!(slow().await.outcome(), "201 replayed");
    assert_eq!(order(mesh, "late").await.outcome(), "201");
}

/// One proxy for all, because Envoy takes seconds to compile the module.
async fn keeps_every_promise(mesh: &Mesh) {
    a_client_that_hung_up_gets_the_real_answer(mesh).await;
    the_application_sees_the_same_request_as_without_detach(mesh).await;
    a_client_cannot_choose_the_destination(mesh).await;
    only_the_applications_own_answers_are_stored(mesh).await;
    authentication_and_authorisation_come_first(mesh).await;
    grpc_is_replayed_through_the_service(mesh).await;
    assert_eq!(faults(&format!("--envoy {}", mesh.envoy.admin.address)).await, [""; 0]);
    a_frozen_replica_is_ejected_and_taken_back(mesh).await;
    a_draining_proxy_stores_the_answer_of_a_client_that_has_left(mesh).await;
}

#[tokio::test]
async fn a_sidecar_detaches_replays_and_limits() {
    keeps_every_promise(&Mesh::start(Role::Sidecar).await).await;
}

#[tokio::test]
async fn a_gateway_does_too_and_limits_addresses_before_authorisation() {
    let mesh = Mesh::start(Role::Gateway).await;
    keeps_every_promise(&mesh).await;

    let banned = |n: u8| {
        let call = mesh.client.get("/").header("x-banned", "yes");
        call.header("x-forwarded-for", format!("203.0.113.{n}")).into_future()
    };
    eventually("callers that RBAC denies are limited, whoever they claim to be", async || {
        let answers = join_all((0..50).map(banned)).await;
        answers.iter().any(|answer| answer.outcome() == "429 limit_exceeded")
    })
    .await;
}

#[tokio::test]
async fn a_sidecar_releases_the_key_when_the_application_is_not_listening() {
    let mesh = Mesh::start_for(Role::Sidecar, free_address(), App::start().await).await;
    assert_eq!(order(&mesh, "k").await.outcome(), "503");
    mesh.envoy.counts("idempotency__orders__released", 1).await;
    eventually("the retry is sent", async || order(&mesh, "k").await.outcome() == "503").await;
}

/// A proxy with this filter JSON, rendered under these flags. Also gives the EnvoyFilter.
async fn rendered(role: Role, detach: Value, flags: &str) -> (Mesh, Value) {
    let filter = json!({
        "namespace": "shop", "service": { "cluster": "weir" },
        "tags": { "user": { "jwt": "sub" }, "caller": { "connection": "peer", "forward": "x-peer" } },
        "limits": [{ "name": "user", "match": { "path": "/v1/**" }, "per": ["user"], "window": { "max": 5, "period": "1m" }, "on_missing": "refuse" }],
        "idempotency": [{ "name": "orders", "match": { "path": "/orders" }, "caller": ["user"], "max_body": "3MB", "detach": detach }],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, filter.to_string()).unwrap();
    let output =
        weir(&format!("render istio --json -n shop --module /m {} {flags}", file.path().display()))
            .await;
    let resource: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let app = App::start().await;
    let mesh =
        Mesh::start_with(role, "shop", std::slice::from_ref(&resource), app.address, app).await;
    authentication_and_authorisation_come_first(&mesh).await;
    assert_eq!(order(&mesh, "large").body(vec![7; 2_900_000]).await.outcome(), "201");
    assert_eq!(faults(&format!("--envoy {}", mesh.envoy.admin.address)).await, [""; 0]);
    (mesh, resource)
}

#[tokio::test]
async fn a_sidecars_port_is_guarded_for_callers_that_arrive_over_hbone() {
    let (mesh, _) =
        rendered(Role::Tunnelled, json!({ "cluster": "d" }), "-l app=shop --port 8000").await;
    a_client_that_hung_up_gets_the_real_answer(&mesh).await;
    assert_eq!(mesh.app.received()[0].header("x-peer"), Some(TUNNEL_PEER));
}

#[tokio::test]
async fn a_waypoint_and_a_gateway_api_gateway_are_guarded_by_name() {
    let target =
        |name| json!([{ "group": "gateway.networking.k8s.io", "kind": "Gateway", "name": name }]);
    let flags = "--waypoint waypoint --for-service shop.shop.svc.cluster.local:8000";
    let (mesh, resource) = rendered(Role::Waypoint, Value::Null, flags).await;
    assert_eq!(mesh.app.received()[0].header("x-peer"), Some(TUNNEL_PEER));
    assert_eq!(
        (&resource["spec"]["targetRefs"], resource["spec"].get("workloadSelector")),
        (&target("waypoint"), None)
    );
    assert!(
        resource["metadata"]["annotations"]["envoyfilter.istio.io/referenced-services"].is_string()
    );

    let (mesh, resource) =
        rendered(Role::Gateway, json!({ "cluster": "d" }), "--gateway-name edge --port 8080").await;
    a_client_that_hung_up_gets_the_real_answer(&mesh).await;
    assert_eq!(resource["spec"]["targetRefs"], target("edge"));
}

#[tokio::test]
async fn the_token_passes_a_sidecar_that_refuses_bearer_tokens_which_are_no_jwt() {
    let (token, limit) = (
        "a-token-that-is-no-jwt",
        json!({ "name": "all", "window": { "max": 1, "period": "1h" } }),
    );
    let stack = Setup::new(json!({ "service": null }))
        .service(&[&format!("--token=shop={token}")])
        .start()
        .await;
    let mut sidecar =
        Bootstrap::render(&json!({ "namespace": "none" }), stack.service.address, free_address());
    sidecar.filters()[0] = serde_json::from_str(
        &jwt::filter().to_string().replace("allow_missing_or_failed", "allow_missing"),
    )
    .unwrap();
    let sidecar = Envoy::start(sidecar).await;
    assert_eq!(
        sidecar
            .client
            .get("/healthz")
            .header("authorization", format!("Bearer {token}"))
            .await
            .status,
        401
    );

    let filter = json!({ "namespace": "shop", "service": { "cluster": "weir", "timeout": "10s" }, "on_outage": "deny", "limits": [limit] });
    let mut guarded = Bootstrap::render(&filter, stack.app.address, sidecar.client.address);
    guarded.environment.push(("WEIR_TOKEN".into(), token.into()));
    let guarded = Envoy::start(guarded).await;
    assert_eq!(
        [guarded.client.get("/").await.status, guarded.client.get("/").await.status],
        [200, 429]
    );
}
