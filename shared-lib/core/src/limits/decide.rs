//! Applies a request to its counters, for counting inside the proxy.
//!
//! `limits/charge.lua` in the `weir` library does the same in Redis. A property test checks that
//! they agree.

use super::{
    Action, Algorithm, Charge, Charges, HOLD_TERM, LEASE_HOLD_TERM, OpenCounter, Ruling, Wait,
};
use crate::Micros;

/// A lease gets at most this fraction of what is left, less what others already hold.
const LEASE_SHARE: u64 = 8;
/// A shorter one would save no trip.
const MIN_LEASE: u64 = 2;

/// `counters` has one for each charge.
pub fn decide(request: &Charges, counters: &mut [OpenCounter]) -> Ruling {
    let Charges { charges, id, action } = request;
    let mut judged = vec![(Wait::None, 0); charges.len()];
    for ((charge, counter), judged) in charges.iter().zip(&mut *counters).zip(&mut judged) {
        let cost = u64::from(charge.cost);
        match action {
            Action::Take { .. } | Action::Look => *judged = counter.judge(charge, *id, 0),
            Action::Settle { .. } => counter.settle(*id, cost, charge.excess.into()),
            Action::Renew if counter.is_slots() => counter.hold(*id, cost, 0, HOLD_TERM),
            Action::Renew => drop(counter.renew(*id, HOLD_TERM)),
            Action::Debt => counter.take(owed(cost, counter), 0),
            Action::Reset => counter.reset(),
        }
    }
    let (turn, lease) = match action {
        Action::Take { lease } => take(request, counters, &mut judged, *lease),
        _ => (0, 0),
    };
    let verdicts = counters.iter().zip(judged).map(|(counter, (wait, _))| counter.verdict(wait));
    Ruling { verdicts: verdicts.map(Some).collect(), turn, lease }
}

/// A calendar quota is billed, so it takes all of a debt. Any other takes what it has left.
fn owed(cost: u64, counter: &OpenCounter) -> u64 {
    match counter.terms.algorithm {
        Algorithm::Calendar(..) => cost,
        _ => cost.min(counter.verdict(Wait::None).remaining),
    }
}

/// `None` if the request is refused.
fn turn_of(charges: &[Charge], judged: &[(Wait, Micros)]) -> Option<Micros> {
    let mut enforced = charges.iter().zip(judged).filter(|(charge, _)| charge.enforced);
    enforced.try_fold(0, |turn, (_, &(wait, own))| (wait == Wait::None).then_some(own.max(turn)))
}

/// Gives the turn and the lease.
fn take(
    Charges { charges, id, .. }: &Charges,
    counters: &mut [OpenCounter],
    judged: &mut [(Wait, Micros)],
    wanted_lease: u32,
) -> (Micros, u32) {
    if let Some(turn @ 1..) = turn_of(charges, judged) {
        for ((charge, counter), judged) in charges.iter().zip(&*counters).zip(&mut *judged) {
            *judged = counter.judge(charge, *id, turn);
        }
    }
    let (is_admitted, turn) = turn_of(charges, judged).map_or((false, 0), |turn| (true, turn));
    let is_plain = judged.iter().all(|judged| *judged == (Wait::None, 0));

    for ((charge, counter), (wait, own_turn)) in charges.iter().zip(&mut *counters).zip(judged) {
        let cost = u64::from(charge.cost);
        match *wait {
            Wait::None if !is_admitted => {}
            Wait::None if charge.settles => counter.hold(*id, cost, turn, HOLD_TERM),
            Wait::None if *own_turn >= turn => counter.take(cost, *own_turn),
            // It waits for another limit, and until then must not get these tokens back.
            Wait::None => counter.hold(*id, cost, turn, 0),
            Wait::For(least) if charge.ban > 0 => *wait = counter.ban(least, charge.ban),
            Wait::Held(_) if counter.is_slots() && charge.ban > 0 => {
                *wait = counter.ban(0, charge.ban);
            }
            // Its place in the queue.
            Wait::Held(_) if charge.settles && charge.delay > 0 => {
                counter.hold(*id, cost, 0, HOLD_TERM);
            }
            Wait::For(_) | Wait::Held(_) | Wait::Forever => {}
        }
    }

    let affordable =
        charges.iter().zip(&*counters).map(|(charge, counter)| affords(charge, counter));
    let wanted = if is_plain { wanted_lease.into() } else { 0 };
    let lease = Some(affordable.fold(wanted, u64::min)).filter(|&lease| lease >= MIN_LEASE);
    for (charge, counter) in charges.iter().zip(counters) {
        lease
            .inspect(|lease| counter.hold(*id, lease * u64::from(charge.cost), 0, LEASE_HOLD_TERM));
    }
    (turn, lease.unwrap_or(0) as u32)
}

/// How long a lease the counter can spare.
fn affords(charge: &Charge, counter: &OpenCounter) -> u64 {
    let spare = counter.verdict(Wait::None).remaining.saturating_sub(counter.held());
    let affordable = spare.checked_div(LEASE_SHARE * u64::from(charge.cost));
    if charge.settles { 0 } else { affordable.unwrap_or(u64::MAX) }
}
