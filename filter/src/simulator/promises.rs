//! Judges a finished run by the five promises, from what its clients and the application saw.

use std::time::Duration;

use serde_json::Value;

use super::{
    application::PRIVATE_ITEM,
    history::{Ask, Call, Limited},
    holds,
    scenario::{
        MAX_LOGINS, MAX_READINGS, MAX_READINGS_PER_USER, OVERRIDDEN_USER, USERS, WORDED_STATUS,
    },
    world::World,
};

/// `detach.timeout`, with the waits before it and the longest stalls.
const LONGEST_HOLD: Duration = Duration::from_secs(45);

pub fn check(world: &World, had_hang_ups: bool) {
    every_request_ends_whole(world);
    holds::check(world, had_hang_ups);
    limits_are_never_exceeded(world, had_hang_ups);
    body_tags_and_overrides_hold(world);
    if world.scenario.filter.enforces_keys {
        keyed_requests_run_at_most_once(world);
    }
    rows_are_never_hidden(world);
    callers_are_kept_apart(world);
}

fn limits_are_never_exceeded(world: &World, had_hang_ups: bool) {
    let (history, filter) = (&world.history, &world.scenario.filter);
    let readings = || history.calls.iter().filter(|call| call.request.ask == Ask::Reading);
    let admitted = |user: Option<&str>| {
        let own = readings().filter(|call| user.is_none_or(|user| call.request.user == user));
        own.filter(|call| call.verdict == "forwarded" || !call.runs.is_empty()).count()
    };
    let counters = world.counters();
    assert!(admitted(None) <= MAX_READINGS * counters, "promise 1: over the shared limit");
    for user in USERS {
        assert!(
            admitted(Some(user)) <= MAX_READINGS_PER_USER * counters,
            "promise 1: {user} is over"
        );
    }

    // One Envoy knows all that it has admitted, and afterwards so does the store.
    let is_exact = world.processes.len() == 1 && !history.has_stalled;
    for user in USERS.into_iter().filter(|_| filter.has_service && !history.has_crashed) {
        let before = readings().filter(|call| !call.is_final && call.request.user == user);
        let before = before.filter(|call| call.verdict == "forwarded").count();
        let allowed =
            if is_exact { MAX_READINGS_PER_USER } else { before.max(MAX_READINGS_PER_USER) };
        assert!(admitted(Some(user)) <= allowed, "promise 1: an outage refilled {user}'s quota");
    }

    // Unless an admission was lost, a refusal means that admitted requests had used a limit up.
    if history.cut_off.is_empty() && !history.has_crashed && !had_hang_ups {
        for refused in readings().filter(|call| call.verdict == "limit_exceeded") {
            let is_used_up = admitted(Some(refused.request.user)) >= MAX_READINGS_PER_USER
                || admitted(None) >= MAX_READINGS;
            assert!(is_used_up, "promise 1: refused below every limit: {refused:?}");
        }
    }
    let orders = history.calls.iter().filter(|call| matches!(call.request.ask, Ask::Order { .. }));
    let is_charged_once = world.service.used("orders") <= orders.count();
    // A lease that is never settled counts in full.
    assert!(is_charged_once || !world.was_calm(), "promise 1: a request was charged twice");
}

fn body_tags_and_overrides_hold(world: &World) {
    for user in USERS {
        let is_own =
            |it: &&Call| it.request.ask == Ask::Limited(Limited::Login) && it.request.user == user;
        let own = world.history.calls.iter().filter(is_own);
        let is_overridden = user == OVERRIDDEN_USER && world.scenario.filter.has_service;
        // In an outage, a proxy may not have heard of the override.
        let max = MAX_LOGINS * world.counters() - if is_overridden { MAX_LOGINS - 1 } else { 0 };
        assert!(
            own.filter(|it| it.verdict == "forwarded").count() <= max,
            "promise 1: {user}'s log-ins"
        );
    }
}

fn keyed_requests_run_at_most_once(world: &World) {
    let calls = &world.history.calls;
    let key = |call: &Call| match call.request.ask {
        Ask::Order { key, .. } => key.map(|key| (call.request.user, key)),
        _ => None,
    };
    for call in calls.iter().filter(|call| key(call).is_some()) {
        let same_key = || calls.iter().filter(|other| key(other) == key(call));
        let runs = Vec::from_iter(same_key().flat_map(|other| &other.runs));
        assert!(runs.len() <= 1, "promise 2: {} runs of {call:?}", runs.len());

        let success = call.answer().filter(|answer| answer.status == 201);
        if let Some(answer) = success {
            assert_eq!(answer.body, runs[0].1.body, "promise 2: not the first answer: {call:?}");
            let first = same_key().find(|other| !other.runs.is_empty()).unwrap();
            assert_eq!(
                first.request.body, call.request.body,
                "promise 2: another payload's answer"
            );
        }
        if call.is_final && world.scenario.filter.has_service && !world.history.has_crashed {
            let earlier = || same_key().filter(|other| !other.is_final);
            let is_certain = earlier().any(|other| other.answer_reached_filter)
                || earlier().all(|other| !other.may_have_been_sent);
            assert!(success.is_some() || !is_certain, "promise 2: a retry was failed: {call:?}");
        }
    }
}

fn rows_are_never_hidden(world: &World) {
    let history = &world.history;
    for call in &history.calls {
        let (Ask::GetItem { id, .. }, Some(answer)) = (call.request.ask, call.answer()) else {
            continue;
        };
        let committed = history.version_at(id, call.arrived);
        let is_hidden = call.verdict == "not_found" || answer.status == 404;
        assert!(committed == 0 || !is_hidden, "promise 3: a real row got 404: {call:?}");

        let never_exists = history.version_at(id, Duration::MAX) == 0;
        let has_bloom = world.scenario.filter.has_service && world.scenario.filter.has_bloom;
        if never_exists && has_bloom && history.cut_off.is_empty() {
            assert!(call.runs.is_empty(), "promise 3: an absent id reached the application");
        }

        // A proxy in an outage of its own keeps only its own clients from the old document.
        let knows_of_writes = !world.scenario.filter.falls_back
            || history.in_outage.is_empty()
            || !history.has_crashed && call.is_final
            || !history.has_stalled && history.cut_off.iter().eq([&call.process]);
        if answer.status == 200 && knows_of_writes {
            let version = document(call)["version"].as_u64().unwrap() as usize;
            assert!(version >= committed, "a write was undone: {committed} for {call:?}");
        }
    }
}

fn every_request_ends_whole(world: &World) {
    for call in &world.history.calls {
        assert!(call.ending.is_some(), "promise 4: never ended: {call:?}");
        assert!(call.held_for <= LONGEST_HOLD, "promise 4: held too long: {call:?}");
        for (body, _) in &call.runs {
            assert!(*body == call.request.body, "the application got another body: {call:?}");
        }
        let Some(answer) = call.answer() else { continue };
        let length = answer.headers.number::<usize>("content-length");
        assert!(
            length.is_none_or(|length| length == answer.body.len()),
            "a wrong length: {call:?}"
        );
        if call.request.ask == Ask::Reading {
            assert_ne!(answer.status, 413, "a body that no guard reads was buffered: {call:?}");
        }
        if call.verdict == "limit_exceeded" && world.scenario.filter.words_refusals {
            let worded = (WORDED_STATUS, &br#"{"error":"limit_exceeded"}"#[..]);
            assert_eq!(
                (answer.status, &answer.body[..]),
                worded,
                "a refusal lost its wording: {call:?}"
            );
        }
        if matches!(&*call.verdict, "cached" | "replayed") {
            assert!(answer.status < 300, "a stored answer was reworded: {call:?}");
        }
    }
    for process in world.processes.iter().filter(|_| !world.history.has_crashed) {
        let metrics = process.counters.borrow();
        let pending = metrics.iter().filter(|(name, _)| name == "weir_pending");
        assert_eq!(pending.map(|(_, count)| count).sum::<i64>(), 0, "the gauge never falls");
    }
    for worker in world.workers.iter().filter(|worker| !worker.has_crashed) {
        assert_eq!(worker.roots.len(), 1, "an old config's root context never ends");
        assert_eq!(worker.vm.body_budget.used(), 0, "a body's copy was never freed");
    }
}

fn callers_are_kept_apart(World { history, scenario, .. }: &World) {
    for call in history.calls.iter().filter(|call| call.answer().is_some_and(|it| it.status < 300))
    {
        let (document, own) = (document(call), call.request.credential.as_str());
        match call.request.ask {
            Ask::Order { .. } => assert_eq!(document["owner"], own, "promise 5: {call:?}"),
            Ask::GetItem { id, meta, backend } => {
                let owner = if id == PRIVATE_ITEM { own } else { "everybody" };
                assert_eq!(document["owner"], owner, "promise 5: {call:?}");
                let meta = meta && scenario.filter.has_service;
                let got = (&document["id"], &document["backend"], document.get("detail").is_none());
                assert_eq!(got, (&id.into(), &backend.into(), meta), "another document: {call:?}");
            }
            Ask::Reading | Ask::PutItem { .. } | Ask::Limited(_) => {}
        }
    }
}

fn document(call: &Call) -> Value {
    let parsed = serde_json::from_slice(&call.answer().unwrap().body);
    parsed.unwrap_or_else(|_| panic!("the answer is not whole: {call:?}"))
}
