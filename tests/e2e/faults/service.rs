//! The service dies, hangs, or leaves its cluster.

use weir_tests::{
    Setup, Stack, eventually, join_all, json,
    traffic::{Kind, QUOTA, Traffic},
};

use super::{ORDERS_ARE_REFUSED, WITHOUT_THE_SERVICE, filter, order, runs_of, under_load};

#[tokio::test]
async fn a_frozen_service_holds_up_no_request() {
    let (stack, traffic) = under_load().await;
    stack.service.process.freeze();
    traffic.sees(WITHOUT_THE_SERVICE).await;
    assert!(stack.envoy.counter("callout__limits__failed").await > 0);
    stack.service.process.thaw();
    traffic.judge().await;
}

#[tokio::test]
async fn with_the_service_killed_limits_fall_back_and_keyed_requests_are_refused() {
    let mut filter = filter();
    filter["on_outage"] = "local".into();
    let stack = Stack::with_postgres(filter).await;
    let traffic = Traffic::start(&stack).await;
    stack.service.process.kill();
    traffic.sees(&[ORDERS_ARE_REFUSED, (Kind::Reading, "200")]).await;

    let readings = (0..20).map(|_| stack.get("/readings").header("x-device", "new").into_future());
    let passed = join_all(readings).await.into_iter().filter(|reading| reading.status == 200);
    assert_eq!(passed.count(), QUOTA);
    assert!(stack.envoy.counter("limit__device__fallback").await > 0);
    let refused = order(&stack, "new").await;
    assert_eq!(refused.outcome(), "503 unavailable");
    assert_eq!(refused.header("retry-after"), Some("1"));
    assert_eq!(runs_of(&stack, "new"), 0);

    stack.service.restart().await;
    traffic.judge().await;
}

#[tokio::test]
async fn a_cluster_with_no_healthy_host_holds_up_no_request() {
    let setup = Setup::new(filter()).postgres().envoy(|envoy| {
        let cluster = envoy.clusters().iter_mut().find(|c| c["name"] == "weir").unwrap();
        cluster["common_lb_config"] = json!({ "healthy_panic_threshold": { "value": 0 } });
        cluster["health_checks"] = json!([{
            "tcp_health_check": {}, "timeout": "5s", "interval": "0.1s",
            "no_traffic_interval": "0.1s", "healthy_threshold": 1, "unhealthy_threshold": 1,
        }]);
    });
    let stack = setup.start().await;
    let traffic = Traffic::start(&stack).await;
    stack.service.process.kill();
    eventually("a callout finds no host", async || {
        stack.envoy.stat("^cluster.weir.upstream_cx_none_healthy$").await > 0
    })
    .await;
    traffic.sees(WITHOUT_THE_SERVICE).await;
    stack.service.restart().await;
    traffic.judge().await;
}
