//! Judges the limits that hold tokens: slots, charges that settle, and leases.

use super::{
    history::{Ask, Call, Limited},
    scenario::{MAX_GUESSES, MAX_JOBS, MAX_PINGS},
    world::World,
};

impl World {
    /// How many parties may each have given out a whole quota. Only a proxy for which the store was
    /// really down may count for itself.
    pub fn counters(&self) -> usize {
        match (self.scenario.filter.has_service, self.scenario.filter.falls_back) {
            (false, _) => self.processes.len(),
            (true, true) => 1 + self.history.in_outage.len(),
            (true, false) => 1,
        }
    }

    /// Whether every question to the store was answered in time.
    pub fn was_calm(&self) -> bool {
        self.history.cut_off.is_empty()
            && self.history.in_outage.is_empty()
            && !self.history.has_crashed
    }

    pub fn count_jobs(&mut self) {
        let running = self.streams.iter().filter(|stream| {
            let call = &self.history.calls[stream.call];
            let is_running =
                call.may_have_been_sent && call.ending.is_none() && !stream.has_response;
            call.request.ask == Ask::Limited(Limited::Job) && is_running
        });
        self.history.most_jobs_at_once = self.history.most_jobs_at_once.max(running.count());
    }
}

pub fn check(world: &World, had_hang_ups: bool) {
    let (calls, counters) = (&world.history.calls, world.counters());
    let of = |kind| calls.iter().filter(move |call| call.request.ask == Ask::Limited(kind));
    let is_forwarded = |call: &&Call| call.verdict == "forwarded";
    assert!(
        world.history.most_jobs_at_once <= MAX_JOBS * counters,
        "promise 1: too many jobs at once"
    );
    let wrong = of(Limited::Guess { is_right: false })
        .filter(|it| it.answer().is_some_and(|it| it.status == 401));
    assert!(wrong.count() <= MAX_GUESSES * counters, "promise 1: too many wrong guesses");
    let pings = of(Limited::Ping).filter(is_forwarded).count();
    assert!(pings <= MAX_PINGS * counters, "promise 1: leases let {pings} pings through");
    if !world.was_calm() || !world.scenario.filter.has_service {
        return;
    }

    assert_eq!(world.service.used("jobs"), 0, "a slot was never given back");
    if !had_hang_ups {
        assert_eq!(world.service.used("pings"), pings, "a lease's unused tokens were lost");
    }
    let cost = |call: &Call| match (call.request.ask, call.answer()) {
        (Ask::Limited(Limited::Prompt { tokens }), Some(answer)) if answer.status == 200 => {
            Some(usize::from(tokens))
        }
        (Ask::Limited(Limited::Prompt { .. }), _) => None,
        _ => Some(0),
    };
    if let Some(tokens) = calls.iter().map(cost).sum::<Option<usize>>() {
        assert_eq!(world.service.used("tokens"), tokens, "the true costs were not settled");
    }
}
