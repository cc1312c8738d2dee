//! Runs seeds. `WEIR_SEEDS` says how many, and `WEIR_SEED` picks one to trace.

use std::{
    collections::BTreeSet,
    env,
    panic::{self, AssertUnwindSafe},
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use super::{mqtt, promises, world::World};

/// A run that reached none of these would prove nothing about it.
const MUST_BE_REACHED: [&str; 41] = [
    "bloom__items__loaded",
    "callout__cache-peeks__answered",
    "callout__presence__answered",
    "idempotency__orders__body_timeout",
    "idempotency__orders__body_too_large",
    "idempotency__orders__lost",
    "idempotency__orders__not_detached",
    "idempotency__orders__other_credential",
    "idempotency__orders__other_payload",
    "idempotency__orders__outcome_unknown",
    "idempotency__orders__ran",
    "idempotency__orders__released",
    "idempotency__orders__replayed",
    "idempotency__orders__replayed_locally",
    "idempotency__orders__still_running",
    "idempotency__orders__unavailable",
    "idempotency__orders__would_replay",
    "limit__all__refused",
    "limit__guesses__refused",
    "limit__jobs__refused",
    "limit__logins__refused",
    "limit__paced__delayed",
    "limit__pings__leased",
    "limit__publishes__fallback",
    "limit__publishes__refused",
    "limit__readers__refused",
    "limit__tokens__unsettled",
    "limit__user__fallback",
    "limit__user__overloaded",
    "limit__user__refused",
    "lookup__items__absent",
    "lookup__items__cache_bypass",
    "lookup__items__cache_hit",
    "lookup__items__not_public",
    "lookup__items__not_ready",
    "lookup__items__remembered_missing",
    "mqtt__connections__accepted",
    "mqtt__connections__limit_exceeded",
    "mqtt__connections__rejected",
    "registry__devices__cached",
    "registry__devices__unavailable",
];

fn run(world: &mut World) {
    (0..world.scenario.proxies).for_each(|_| world.start_proxy());
    let during = world.rng.choice([30, 300, 5000]).unwrap();
    let had_hang_ups = world.scenario.faults.hang_ups > 0.0;
    if world.scenario.filter.mqtt.is_some() {
        world.plan_devices(during);
    } else {
        world.plan_requests(during);
    }
    world.plan_mishaps(during);
    world.run_until_quiet();
    world.plan_final_requests();
    world.run_until_quiet();
    promises::check(world, had_hang_ups);
    mqtt::promises::check(world);
}

/// Gives the counters that rose, or `None` if a promise was broken.
fn try_seed(seed: u64, is_traced: bool) -> Option<Vec<String>> {
    let mut world = World::new(seed, is_traced);
    let result = panic::catch_unwind(AssertUnwindSafe(|| run(&mut world)));
    world.trace.iter().flatten().for_each(|line| println!("{line}"));
    result.ok()?;
    let counters = world.processes.iter().flat_map(|process| process.counters.take());
    Some(counters.filter(|(_, count)| *count > 0).map(|(name, _)| name).collect())
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().filter(|text| !text.is_empty()).map(|text| text.parse().expect(name))
}

#[test]
fn the_promises_hold_in_every_order_of_events() {
    if let Some(seed) = setting("WEIR_SEED") {
        return assert!(try_seed(seed, true).is_some(), "seed {seed} fails");
    }
    let (seeds, next, first_failure) =
        (setting("WEIR_SEEDS").unwrap_or(10_000), AtomicU64::new(0), AtomicU64::new(u64::MAX));
    let work = || {
        let mut reached = BTreeSet::new();
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < seeds.min(first_failure.load(Ordering::Relaxed))
        {
            match try_seed(seed, false) {
                Some(counters) => reached.extend(counters),
                None => drop(first_failure.fetch_min(seed, Ordering::Relaxed)),
            }
        }
        reached
    };
    let reached: BTreeSet<_> = thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let seed = first_failure.into_inner();
    assert!(seed == u64::MAX, "seed {seed} fails; `make simulate SEED={seed}` shows its events");
    for name in MUST_BE_REACHED {
        assert!(reached.contains(&format!("weir_{name}")), "none of {seeds} seeds reached {name}");
    }
}

#[test]
fn a_seed_repeats_exactly() {
    let trace = |seed| {
        let mut world = World::new(seed, true);
        run(&mut world);
        (world.trace, format!("{:?}", world.history))
    };
    for seed in 0..100 {
        let elsewhere = thread::spawn(move || trace(seed)).join().unwrap();
        assert!(trace(seed) == elsewhere && trace(seed + 1) != elsewhere, "seed {seed}");
    }
}
