//! Keeps bindings and presence from the `online` and `offline` events in a Redis Stream.

use std::time::Duration;

use redis::streams::{StreamAutoClaimReply, StreamId, StreamInfoConsumersReply, StreamReadReply};

use super::{CHANGES_PER_CALL, Change, Registry, too_large};
use crate::{Background, Error, Result, stores::now};

const GROUP: &str = "weir";
const POLL_EVERY: Duration = Duration::from_millis(200);
/// An event that a worker has held this long is taken over.
const ABANDONED_AFTER_MS: usize = 3000;
const MAX_BAD_EVENTS: usize = 1000;
/// One event from the far future would outrank all that follow it.
const MAX_CLOCK_SKEW_MS: u64 = 60_000;

/// In 1973. A time in seconds is less, and would lose to every other event.
const EARLIEST_MS: u64 = 100_000_000_000;

#[derive(Clone)]
pub struct EventWorker {
    registry: Registry,
    stream: String,
    consumer: String,
}

impl EventWorker {
    pub fn start(registry: Registry) -> Background {
        let consumer = format!("{:016x}", rand::random::<u64>());
        let worker = Self { stream: registry.key("events"), registry, consumer };
        Background::every(POLL_EVERY, "consume device events", move || {
            let worker = worker.clone();
            async move { worker.catch_up().await }
        })
    }

    async fn catch_up(&self) -> Result<()> {
        loop {
            let events = match self.fetch().await {
                Err(error) if error.is_redis_code("NOGROUP") => {
                    let create = ("CREATE", &self.stream, GROUP, "0", "MKSTREAM");
                    return self.registry.redis.run(redis::cmd("XGROUP").arg(create)).await;
                }
                events => events?,
            };
            if events.is_empty() {
                return Ok(());
            }
            self.apply(&events).await?;
        }
    }

    /// Abandoned events first, then new ones.
    async fn fetch(&self) -> Result<Vec<StreamId>> {
        let redis = &self.registry.redis;
        let count = ("COUNT", CHANGES_PER_CALL);
        let claim = (&self.stream, GROUP, &self.consumer, ABANDONED_AFTER_MS, "0", count);
        let abandoned: StreamAutoClaimReply =
            redis.run(redis::cmd("XAUTOCLAIM").arg(claim)).await?;
        if !abandoned.claimed.is_empty() {
            return Ok(abandoned.claimed);
        }
        let read = ("GROUP", GROUP, &self.consumer, count, "STREAMS", &self.stream, ">");
        let new: Option<StreamReadReply> = redis.run(redis::cmd("XREADGROUP").arg(read)).await?;
        if new.is_some() && rand::random_ratio(1, 100) {
            self.forget_dead_workers().await?;
        }
        Ok(new.into_iter().flat_map(|reply| reply.keys).flat_map(|stream| stream.ids).collect())
    }

    async fn apply(&self, events: &[StreamId]) -> Result<()> {
        let (mut good, mut changes, mut bad) = (Vec::new(), Vec::new(), Vec::new());
        for event in events {
            match parse(event) {
                Ok(change) => {
                    good.push(event);
                    changes.push(change);
                }
                Err(error) => bad.push((event, error.to_string())),
            }
        }
        for index in self.registry.apply_events(&changes).await? {
            bad.extend(good.get(index).zip(changes.get(index)).map(|(&e, c)| (e, too_large(c))));
        }

        // Only now are the events acknowledged, so a crash repeats them and loses none.
        let mut finish = redis::pipe();
        for (event, error) in &bad {
            let command = finish.cmd("XADD").arg(self.registry.key("bad-events"));
            command.arg(("MAXLEN", MAX_BAD_EVENTS, "*", "error", error, "id", &event.id));
            for name in event.map.keys() {
                command.arg(name).arg(event.get::<Vec<u8>>(name).unwrap_or_default());
            }
        }
        let ids: Vec<_> = events.iter().map(|event| &event.id).collect();
        finish.xdel(&self.stream, &ids).xack(&self.stream, GROUP, &ids);
        self.registry.redis.run_all::<()>(&finish).await?;

        for (outcome, count) in [("applied", events.len() - bad.len()), ("bad", bad.len())] {
            let labels =
                [("namespace", self.registry.namespace.to_string()), ("outcome", outcome.into())];
            metrics::counter!("weir_device_events_total", &labels).increment(count as u64);
        }
        Ok(())
    }

    async fn forget_dead_workers(&self) -> Result<()> {
        let redis = &self.registry.redis;
        let list = ("CONSUMERS", &self.stream, GROUP);
        let workers: StreamInfoConsumersReply = redis.run(redis::cmd("XINFO").arg(list)).await?;
        for dead in workers.consumers.iter().filter(|w| w.pending == 0 && w.idle > 3_600_000) {
            let delete = ("DELCONSUMER", &self.stream, GROUP, &dead.name);
            redis.run::<()>(redis::cmd("XGROUP").arg(delete)).await?;
        }
        Ok(())
    }
}

fn parse(event: &StreamId) -> Result<Change> {
    let field = |name: &str| event.get::<String>(name);
    let online = match field("type").as_deref() {
        Some("online") => true,
        Some("offline") => false,
        _ => return Err(Error::invalid("expected `type` to be `online` or `offline`")),
    };
    let (added, sequence) = event.id.split_once('-').unwrap_or_default();
    let at = match field("at") {
        None => added.parse::<u64>().unwrap_or_default(),
        Some(at) => {
            let plausible = EARLIEST_MS..=now() / 1000 + MAX_CLOCK_SKEW_MS;
            let expected =
                "expected `at` in milliseconds since 1970, not seconds, and not in the future";
            at.parse()
                .ok()
                .filter(|at| plausible.contains(at))
                .ok_or_else(|| Error::invalid(expected))?
        }
    };
    let order = format!("{at:020}{added:0>20}{sequence:0>20}");
    let device = field("device").unwrap_or_default();
    Change::to(&device)?.event(online, order, field("client").as_deref())
}
