//! The shipped ways of stopping Envoy.

use std::process::ExitStatus;

use nix::sys::signal::Signal::SIGTERM;
use weir_core::config::Policy;
use weir_tests::*;

use super::{read, read_yaml};

const CLIENTS: usize = 32;

fn setup() -> Setup {
    let rules = json!([
        { "name": "routed", "match": { "path": "/routed" }, "caller": ["user"] },
        { "name": "detached", "caller": ["user"], "detach": { "cluster": "detached" } },
    ]);
    Setup::new(json!({ "idempotency": rules })).envoy(|envoy| envoy.with_drain = true)
}

async fn until_exit(envoy: &Envoy) -> ExitStatus {
    let mut status = None;
    eventually("Envoy exits", async || {
        status = envoy.process.exit_status();
        status.is_some()
    })
    .await;
    status.unwrap()
}

#[tokio::test]
async fn sigterm_under_32_keyed_clients_leaves_no_key_unknown() {
    let stack = setup().postgres().start().await;
    let order = |client: &Client, number: usize, key: usize| {
        let call = client.post(["/routed", "/detached"][number % 2]);
        call.header("x-user", number.to_string()).key(&key.to_string())
    };
    // Returns its last key, which Envoy did not take.
    let keep_ordering = async |number| {
        let client = stack.keep_alive();
        for key in 0.. {
            match order(&client, number, key).header("x-reply-after", "100").try_send().await {
                Ok(response) => assert_eq!(response.outcome(), "201"),
                Err(_) => return key,
            }
        }
        unreachable!()
    };
    // This one is still running, with no client, when all the others have ended.
    let abandoned = || order(&stack, CLIENTS + 1, 0).header("x-reply-when", "released");
    abandoned().hang_up(stack.app.until_runs(1)).await;
    let stop = async {
        stack.app.until_runs(3 * CLIENTS).await;
        stack.envoy.process.signal(SIGTERM);
    };
    let (last_keys, ()) = tokio::join!(join_all((0..CLIENTS).map(keep_ordering)), stop);
    sleep_ms(1000).await;
    assert_eq!(stack.envoy.process.exit_status(), None);
    stack.app.release();
    assert!(until_exit(&stack.envoy).await.success(), "{}", stack.envoy.process.log());

    let running = "select count(*) from weir.claims where state = 'running'";
    assert_eq!(stack.postgres().number(running).await, 0);
    stack.envoy.restart().await;
    assert_eq!(abandoned().await.outcome(), "201 replayed");
    for (number, last) in last_keys.into_iter().enumerate() {
        assert_eq!(order(&stack, number, last).await.outcome(), "201");
        if let Some(answered) = last.checked_sub(1) {
            assert_eq!(order(&stack, number, answered).await.outcome(), "201 replayed");
        }
    }
}

#[tokio::test]
async fn a_request_that_never_ends_holds_the_drain_only_for_drain_seconds() {
    let impatient =
        |envoy: &mut Bootstrap| envoy.environment.push(("DRAIN_SECONDS".into(), "1".into()));
    let stack = setup().envoy(impatient).start().await;
    let held = tokio::spawn(stack.get("/").header("x-reply-when", "released").try_send());
    stack.app.until_runs(1).await;
    stack.envoy.process.signal(SIGTERM);
    until_exit(&stack.envoy).await;
    assert!(stack.envoy.process.log().contains("still at work after 1 s"));
    assert!(held.await.unwrap().is_err());
}

#[test]
fn the_shipped_grace_periods_outlast_a_detached_request() {
    let seconds =
        |text: &Value| text.as_str().unwrap().trim_end_matches('s').parse::<u64>().unwrap();
    let detached = |path: &str| {
        let config = Policy::compile(read(path).as_bytes()).unwrap();
        config.idempotency[0].detach.as_ref().unwrap().timeout.duration().as_secs()
    };
    let script = read("envoy/with-drain");
    let drain: u64 = script.split(['}', '-']).find_map(|it| it.parse().ok()).unwrap();
    let compose = read_yaml("envoy/docker-compose.yml");
    assert!(detached("envoy/weir.json") < drain);
    assert!(drain < seconds(&compose["services"]["envoy"]["stop_grace_period"]));

    let pod = &read_yaml("istio/drain.patch.yaml")["spec"]["template"];
    let proxy = pod["metadata"]["annotations"]["proxy.istio.io/config"].as_str().unwrap();
    let drain =
        seconds(&serde_saphyr::from_str::<Value>(proxy).unwrap()["terminationDrainDuration"]);
    assert!(detached("istio/sidecar/weir.json").max(detached("istio/gateway/weir.json")) < drain);
    assert!(drain < pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap());
}
