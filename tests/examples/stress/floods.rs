//! Many clients at once, while every store is healthy.

use weir_tests::{Redis, eventually};

use crate::{
    fleet::{Fleet, LARGE_BYTES, document, reading},
    load::{Load, Scale, Verdict, count},
};

pub async fn connections(scale: Scale) -> Verdict {
    let (connections, devices) = (scale.of(8000), scale.of(1000));
    let fleet = Fleet::start().await;
    fleet.exhaust(0..devices).await;
    let flood = Load::new(connections, scale.duration());
    let samples = flood.run(&fleet.stack, move |client, n| reading(client, n % devices)).await;

    let passed = fleet.total_excess(devices);
    let [refused, shed, unanswered] = ["429", "503", "no answer"].map(|it| count(&samples, it));
    Verdict {
        input: format!("{connections} connections from {devices} exhausted devices"),
        result: format!(
            "{passed} passed; {refused} got 429, {shed} 503 and {unanswered} no answer"
        ),
        held: passed == 0 && unanswered == 0,
    }
}

pub async fn readers_of_one_document(scale: Scale) -> Verdict {
    let (readers, devices) = (scale.of(200), scale.of(1000));
    let fleet = Fleet::start().await;
    let (stack, other) = (&fleet.stack, fleet.stack.another_proxy().await);
    fleet.exhaust(0..devices).await;
    eventually("the document is cached", async || {
        let runs = stack.app.runs();
        document(&other.0.client, 1).await.status == 200 && stack.app.runs() == runs
    })
    .await;

    let before = sent_bytes(&stack.redis).await;
    let (reads, _) = tokio::join!(
        Load::new(readers, scale.duration()).run(&other.0.client, |client, _| document(client, 1)),
        Load::new(1, scale.duration()).paced(10).run(stack, move |it, n| reading(it, n % devices)),
    );
    let copies = (sent_bytes(&stack.redis).await - before) / LARGE_BYTES;
    let whole = reads.iter().filter(|read| read.bytes == LARGE_BYTES).count();
    let (passed, fallbacks) = (fleet.total_excess(devices), fleet.fallbacks().await);
    Verdict {
        input: format!("{readers} readers of one cached 900 KB document"),
        result: format!(
            "{whole} of {} reads were served, and Redis sent it {copies} times; another proxy \
             fell back {fallbacks} times and let {passed} pass",
            reads.len()
        ),
        held: whole == reads.len() && passed == 0 && fallbacks == 0,
    }
}

async fn sent_bytes(redis: &Redis) -> usize {
    let stats: redis::InfoDict = redis.run(&["INFO", "stats"]).await;
    stats.get("total_net_output_bytes").unwrap()
}
