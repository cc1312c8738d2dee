//! Turns a batch of requests into script calls, so that a slot that hangs delays only its own.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use futures_util::{
    StreamExt,
    future::{self, join},
    stream::FuturesUnordered,
};
use weir_core::{
    Micros,
    limits::{Charge, Charges, Verdict, Verdicts, admits},
};

use super::script::{self, Call, Purpose};
use crate::{
    Name, Redis, Result,
    stores::slots::{Slot, Slots},
};

pub struct Batch<'b> {
    pub redis: &'b Redis,
    pub slots: &'b Slots,
    pub namespace: &'b Name,
    /// The time, in place of Redis's clock.
    pub at: Option<Micros>,
    pub deadline: Option<Instant>,
}

/// One request, and what is known of it so far.
struct Request<'r> {
    index: usize,
    charges: &'r [Charge],
    verdicts: Result<Verdicts>,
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
    pub async fn decide(&self, requests: &[Charges]) -> Vec<Result<Verdicts>> {
        let mut by_slot: BTreeMap<Option<u8>, Vec<Request>> = BTreeMap::new();
        for (index, Charges(charges)) in requests.iter().enumerate() {
            let slot = charges.iter().find_map(script::shard).filter(|_| self.redis.is_cluster());
            let verdicts = Ok(vec![None; charges.len()]);
            by_slot.entry(slot).or_default().push(Request { index, charges, verdicts });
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
        all.into_iter().map(|request| request.verdicts).collect()
    }

    /// All of the charges must share one slot.
    pub async fn call(
        &self,
        requests: Vec<Vec<&Charge>>,
        purpose: Purpose,
    ) -> Result<Vec<Vec<Verdict>>> {
        let Some(first) = requests.iter().flatten().next() else { return Ok(Vec::new()) };
        let redis = self.redis.sending_by(self.deadline);
        let call = Call::new(redis, self.namespace, &requests, purpose);
        self.slot(script::shard(first)).call(self.deadline, call.run(self.at)).await
    }

    pub fn slot(&self, shard: Option<u8>) -> Arc<Slot> {
        self.slots.get(script::slot_prefix(self.redis, self.namespace, shard))
    }

    /// Adds this round's verdicts to the requests that nothing has refused yet.
    async fn ask<'r>(&self, round: Round, mut requests: Vec<Request<'r>>) -> Vec<Request<'r>> {
        let (mut open, mut asked) = (Vec::new(), Vec::new());
        for request in &mut requests {
            let charges = request.charges;
            let own: Vec<_> = charges.iter().filter(|charge| round.includes(charge)).collect();
            if !own.is_empty() && request.verdicts.as_ref().is_ok_and(|all| admits(charges, all)) {
                open.push(request);
                asked.push(own);
            }
        }
        match self.call(asked, Purpose::Decide).await {
            Ok(replies) => {
                for (request, reply) in open.into_iter().zip(replies) {
                    let places = request.charges.iter().zip(request.verdicts.iter_mut().flatten());
                    let places = places.filter(|(charge, _)| round.includes(charge));
                    places.zip(reply).for_each(|((_, place), verdict)| *place = Some(verdict));
                }
            }
            Err(error) => open.into_iter().for_each(|open| open.verdicts = Err(error.clone())),
        }
        requests
    }

    async fn half_time(&self) {
        let Some(deadline) = self.deadline else { return future::pending().await };
        tokio::time::sleep(deadline.saturating_duration_since(Instant::now()) / 2).await;
    }
}
