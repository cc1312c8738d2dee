//! Turns a batch of requests into script calls, so that a slot that hangs delays only its own.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use futures_util::{
    StreamExt,
    future::{self, join},
    stream::FuturesUnordered,
};
use weir_core::{
    Micros,
    limits::{Action, Charge, Charges, Ruling, admits},
};

use super::{
    script::{self, Call, Outcome, Part, Saved},
    usage::Usage,
};
use crate::{
    Name, Redis, Result,
    stores::{
        now,
        slots::{Slot, Slots},
    },
};

pub struct Batch<'b> {
    pub redis: &'b Redis,
    pub slots: &'b Slots,
    /// `None` with no Postgres.
    pub usage: Option<&'b Usage>,
    pub namespace: &'b Name,
    /// The time, in place of Redis's clock.
    pub at: Option<Micros>,
    pub deadline: Option<Instant>,
}

/// One request, and what is known of it so far.
struct Request<'r> {
    index: usize,
    charges: &'r Charges,
    ruling: Result<Ruling>,
}

#[derive(Clone, Copy)]
enum Round {
    Sharded,
    Wide,
}

impl Round {
    fn includes(self, charge: &Charge) -> bool {
        charge.shard.is_some() == matches!(self, Self::Sharded)
    }
}

impl Batch<'_> {
    /// Sharded limits go first, so that one noisy device cannot drain a wider limit. The shards that
    /// answer in half of the time share one call for the wide limits, and the others make their own.
    pub async fn decide(&self, requests: &[Charges]) -> Vec<Result<Ruling>> {
        let mut by_slot: BTreeMap<Option<u8>, Vec<Request>> = BTreeMap::new();
        for (index, charges) in requests.iter().enumerate() {
            let slot =
                charges.charges.iter().find_map(script::shard).filter(|_| self.redis.is_cluster());
            let ruling = Ok(vec![None; charges.charges.len()].into());
            by_slot.entry(slot).or_default().push(Request { index, charges, ruling });
        }
        let mut sharded = FuturesUnordered::new();
        for group in by_slot.into_values() {
            sharded.push(self.ask(Round::Sharded, group));
        }
        let mut prompt: Vec<Request> = sharded.by_ref().take_until(self.half_time()).concat().await;
        prompt.sort_by_key(|request| request.index);

        let late = async {
            let (mut wide, mut decided) = (FuturesUnordered::new(), Vec::new());
            loop {
                tokio::select! {
                    Some(group) = sharded.next() => wide.push(self.ask(Round::Wide, group)),
                    Some(group) = wide.next() => decided.extend(group),
                    else => return decided,
                }
            }
        };
        let (mut all, late) = join(self.ask(Round::Wide, prompt), late).await;
        all.extend(late);
        all.sort_by_key(|request| request.index);
        all.into_iter().map(|request| request.ruling).collect()
    }

    /// All of the charges must share one slot. A request whose calendar quota Redis may have lost
    /// is applied in a second call, with what Postgres has.
    async fn call(&self, parts: &[Part<'_>]) -> Vec<Result<Vec<Outcome>>> {
        let at = self.at.unwrap_or_else(now);
        let Some(usage) = self.usage else {
            return self.run(parts, at, |_| Saved::Unavailable).await;
        };
        let mut replies = self.run(parts, at, |_| Saved::NotLookedUp).await;
        self.note_usage(usage, at, parts, &replies);

        let is_unapplied =
            |reply: &Result<Vec<Outcome>>| reply.iter().flatten().any(|it| it.verdict.is_none());
        let pairs = parts.iter().zip(&mut replies).filter(|(_, reply)| is_unapplied(reply));
        let (again, places): (Vec<_>, Vec<_>) =
            pairs.map(|(part, reply)| (part.clone(), reply)).unzip();
        if !again.is_empty() {
            let charges = again.iter().flat_map(|part| part.charges.iter().copied());
            let saved =
                usage.look_up(self.namespace, charges.collect(), at, self.half_time()).await;
            let second = self.run(&again, at, |charge| saved.of(charge)).await;
            self.note_usage(usage, at, &again, &second);
            places.into_iter().zip(second).for_each(|(place, reply)| *place = reply);
        }
        replies
    }

    fn note_usage(
        &self,
        usage: &Usage,
        at: Micros,
        parts: &[Part],
        replies: &[Result<Vec<Outcome>>],
    ) {
        let outcomes = parts
            .iter()
            .zip(replies)
            .flat_map(|(part, reply)| part.charges.iter().zip(reply.iter().flatten()));
        usage.note(
            self.namespace,
            at,
            outcomes.filter_map(|(charge, it)| Some((*charge, it.count?))),
        );
    }

    /// Raises a calendar quota's count in Redis, if it is lower.
    pub async fn raise(&self, charge: &Charge, used: u64, at: Micros) -> Result<()> {
        let request = &Charges::new(Action::Look, Vec::new());
        let replies =
            self.run(&[Part { request, charges: vec![charge] }], at, |_| Saved::Used(used)).await;
        replies.into_iter().try_for_each(|reply| reply.map(drop))
    }

    async fn run(
        &self,
        parts: &[Part<'_>],
        at: Micros,
        saved: impl Fn(&Charge) -> Saved,
    ) -> Vec<Result<Vec<Outcome>>> {
        let Some(first) = parts.iter().flat_map(|part| &part.charges).next() else {
            return Vec::new();
        };
        let redis = self.redis.sending_by(self.deadline);
        let replies = match Call::new(redis, self.namespace, parts, at, saved) {
            Ok(call) => {
                self.slot(script::shard(first)).call(self.deadline, call.run(self.at)).await
            }
            Err(error) => Err(error),
        };
        match replies {
            Ok(replies) => replies.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error); parts.len()],
        }
    }

    pub fn slot(&self, shard: Option<u8>) -> Arc<Slot> {
        self.slots.get(script::slot_prefix(self.redis, self.namespace, shard))
    }

    /// Adds this round's verdicts to the requests that nothing has refused yet.
    async fn ask<'r>(&self, round: Round, mut requests: Vec<Request<'r>>) -> Vec<Request<'r>> {
        let (mut open, mut asked) = (Vec::new(), Vec::new());
        for request in &mut requests {
            let all = &request.charges.charges;
            let charges: Vec<_> = all.iter().filter(|charge| round.includes(charge)).collect();
            if !charges.is_empty()
                && request.ruling.as_ref().is_ok_and(|it| admits(all, &it.verdicts))
            {
                asked.push(Part { request: request.charges, charges });
                open.push(request);
            }
        }
        for (request, reply) in open.into_iter().zip(self.call(&asked).await) {
            match (&mut request.ruling, reply) {
                (Ok(ruling), Ok(outcomes)) => {
                    let places = request.charges.charges.iter().zip(&mut ruling.verdicts);
                    let places = places.filter(|(charge, _)| round.includes(charge));
                    for ((_, place), outcome) in places.zip(outcomes) {
                        *place = outcome.verdict;
                        (ruling.turn, ruling.lease) =
                            (ruling.turn.max(outcome.turn), outcome.lease);
                    }
                }
                (ruling, Err(error)) => *ruling = Err(error),
                (Err(_), Ok(_)) => {}
            }
        }
        requests
    }

    async fn half_time(&self) {
        let Some(deadline) = self.deadline else { return future::pending().await };
        tokio::time::sleep(deadline.saturating_duration_since(Instant::now()) / 2).await;
    }
}
