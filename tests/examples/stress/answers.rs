//! Large answers, which must cost nobody else anything.

use std::time::Instant;

use futures_util::{StreamExt, future::ready, stream};
use weir_tests::{Redis, TIMEOUT, join_all, sleep_ms, traffic::QUOTA};

use crate::{
    fleet::{self, Fleet, document, order, reading},
    load::{Load, Scale, Verdict, count},
};

/// The documented bound on the bodies that a worker holds, for the harness's two workers.
const BODY_BUDGET_MB: u64 = 2 * 256;

pub async fn large_beside_small(scale: Scale) -> Verdict {
    let connections = scale.of(16);
    let fleet = Fleet::start().await;
    let (stack, duration) = (&fleet.stack, scale.duration());
    let (large, small) = tokio::join!(
        Load::new(connections, duration).run(stack, |it, key| order(it, "heavy", "large", key)),
        Load::new(4, duration).paced(20).run(stack, |it, key| order(it, "light", "small", key)),
    );

    // Through the other proxy, which has only the stores to go by.
    let (client, give_up) = (fleet.patient.client.keep_alive(), Instant::now() + TIMEOUT);
    let is_stored = async |key| loop {
        let retry = order(&client, "light", "small", key).await;
        if retry.outcome() != "409 still_running" || Instant::now() > give_up {
            return retry.is_replay();
        }
        sleep_ms(100).await;
    };
    let keys: Vec<_> = small.iter().filter(|it| it.outcome == "201").map(|it| it.number).collect();
    let retries = stream::iter(keys.iter().copied()).map(is_stored).buffer_unordered(16);
    let lost = retries.filter(|is_stored| ready(!is_stored)).count().await;
    Verdict {
        input: format!("One caller's {connections} connections get 900 KB answers"),
        result: format!(
            "{lost} of another caller's {} small answers were not stored, and it was refused {} \
             times; the heavy caller got {} answers and {} refusals",
            keys.len(),
            small.len() - keys.len(),
            count(&large, "201"),
            count(&large, "503"),
        ),
        held: lost == 0 && !keys.is_empty(),
    }
}

pub async fn more_than_redis_holds(scale: Scale) -> Verdict {
    const DEVICES: usize = 20;
    let (answers, megabytes) = (scale.of(300), scale.of(256));
    let redis = Redis::start_with(&["--maxmemory", &format!("{megabytes}mb")]).await;
    let fleet = Fleet::start_on(fleet::filter(), |setup| setup, redis).await;
    let (stack, client) = (&fleet.stack, fleet.patient.client.keep_alive());
    let fill = async |n| {
        while order(&client, "heavy", "large", n).await.status == 503 {
            sleep_ms(100).await;
        }
        document(&client, n).await;
    };
    let filling = stream::iter(0..answers).for_each_concurrent(2, fill);
    tokio::time::timeout(4 * TIMEOUT, filling).await.expect("the answers were never accepted");
    // Copies are written after the client has its answer.
    sleep_ms(1000).await;

    let memory: redis::InfoDict = stack.redis.run(&["INFO", "memory"]).await;
    let used = memory.get::<usize>("used_memory").unwrap() >> 20;
    let mut admitted = 0;
    for proxy in [&fleet.patient.client, &stack.envoy.client] {
        for device in (0..DEVICES).flat_map(|device| [device; QUOTA]) {
            admitted += usize::from(reading(proxy, device).await.status == 200);
        }
    }
    let (due, fallbacks) = (DEVICES * QUOTA, fleet.fallbacks().await);
    let errors: String = stack.redis.run(&["INFO", "errorstats"]).await;
    let is_full = errors.contains("errorstat_OOM");
    Verdict {
        input: format!("{answers} answers and documents of 900 KB, with {megabytes} MB of Redis"),
        result: format!(
            "Redis holds {used} MB, and {} writes; limits admitted {admitted} of {due} due, and \
             fell back {fallbacks} times",
            if is_full { "refused" } else { "took all" }
        ),
        held: admitted == due && fallbacks == 0 && !is_full,
    }
}

pub async fn never_read(scale: Scale) -> Verdict {
    let clients = scale.of(40);
    let fleet = Fleet::start().await;
    let (stack, envoy) = (&fleet.stack, &fleet.stack.envoy.process);
    let (before, runs) = (envoy.resident_bytes(), stack.app.runs());
    let request = |key| {
        stack.raw(format!(
            "POST /orders/huge HTTP/1.1\r\nhost: shop\r\nx-user: stalled\r\n\
             idempotency-key: {key}\r\ncontent-length: 0\r\n\r\n"
        ))
    };
    let _sockets = join_all((0..clients).map(request)).await;
    let (began, mut peak) = (Instant::now(), before);
    while began.elapsed() < 2 * scale.duration() {
        sleep_ms(50).await;
        peak = peak.max(envoy.resident_bytes());
    }

    let (growth, ran) = ((peak - before) >> 20, stack.app.runs() - runs);
    let other = order(stack, "light", "small", 0).await.outcome();
    Verdict {
        input: format!("{clients} clients never read their 25 MB detached answers"),
        result: format!(
            "{ran} ran; Envoy grew by {growth} MB, of a budget of {BODY_BUDGET_MB} MB; another \
             caller got {other}"
        ),
        held: ran > 0 && growth <= BODY_BUDGET_MB && other == "201",
    }
}
