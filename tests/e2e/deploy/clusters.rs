//! What rendered clusters do about lost replicas and idle connections.

use weir_tests::*;

use super::{doctor::faults, read_yaml};

async fn until_healthy(stack: &Stack, replicas: u64) {
    eventually(&format!("{replicas} replicas are healthy"), async || {
        stack.envoy.stat("^cluster.weir.membership_healthy$").await == replicas
    })
    .await;
}

/// On a busy machine the sound replica may miss a check, and then both are used for a moment.
async fn until_the_limit_is_exact(stack: &Stack) {
    let mut device = rand::random::<u32>() as u64;
    eventually("a device gets its quota and no 503", async || {
        device += 1;
        let mut statuses = Vec::new();
        for _ in 0..20 {
            statuses.push(stack.get("/").header("x-device", device.to_string()).await.status);
        }
        statuses == [[200; 5], [429; 5], [429; 5], [429; 5]].concat()
    })
    .await;
}

#[tokio::test]
async fn a_lost_replica_is_ejected_and_taken_back_and_the_last_is_never_given_up() {
    let limit =
        json!({ "name": "each", "per": ["device"], "window": { "max": 5, "period": "1h" } });
    let setup = Setup::new(json!({ "on_outage": "deny", "limits": [limit] }));
    let stack = setup.replicas(2).start().await;
    let (first, second) = (&stack.service, &stack.other_replicas[0]);
    assert_eq!(faults(&format!("--envoy {}", stack.envoy.admin.address)).await, [""; 0]);

    first.process.freeze();
    until_healthy(&stack, 1).await;
    until_the_limit_is_exact(&stack).await;
    first.process.thaw();
    until_healthy(&stack, 2).await;

    second.process.kill();
    until_healthy(&stack, 1).await;
    until_the_limit_is_exact(&stack).await;
    second.restart().await;
    until_healthy(&stack, 2).await;

    // Both are too slow for the check, and not for the filter.
    [first, second].iter().for_each(|replica| replica.process.freeze());
    until_healthy(&stack, 0).await;
    let sent = async || stack.envoy.stat("^cluster.weir.upstream_rq_total$").await;
    let before = sent().await;
    let reading = tokio::spawn(stack.get("/").header("x-device", "patient").into_future());
    eventually("the batch is sent", async || sent().await > before).await;
    [first, second].iter().for_each(|replica| replica.process.thaw());
    assert_eq!(reading.await.unwrap().status, 200);
    assert_eq!(stack.envoy.stat("^cluster.weir.upstream_cx_none_healthy$").await, 0);
}

#[tokio::test]
async fn envoy_closes_an_idle_connection_to_the_application() {
    let rule = json!({ "name": "all", "caller": ["user"], "detach": { "cluster": "detached" } });
    let stack = Stack::with_postgres(json!({ "idempotency": [rule] })).await;
    assert_eq!(stack.post("/").header("x-user", "ann").key("k").await.outcome(), "201");
    eventually("Envoy closes it", async || {
        stack.envoy.stat("^cluster.application.upstream_cx_idle_timeout$").await == 1
    })
    .await;
}

#[test]
fn every_way_to_the_application_closes_before_gunicorn_does() {
    let of_cluster = |cluster: &Value| {
        let options = cluster["typed_extension_protocol_options"].as_object().unwrap();
        options.values().next().unwrap()["common_http_protocol_options"]["idle_timeout"].clone()
    };
    let rule = read_yaml("istio/sidecar/destinationrule.yaml");
    let sidecar = read_yaml("istio/sidecar/envoyfilter.yaml");
    for timeout in [
        of_cluster(&read_yaml("envoy/envoy.yaml")["static_resources"]["clusters"][0]),
        of_cluster(&sidecar["spec"]["configPatches"][3]["patch"]["value"]),
        rule["spec"]["trafficPolicy"]["connectionPool"]["http"]["idleTimeout"].clone(),
    ] {
        assert_eq!(timeout, "1s");
    }
}
