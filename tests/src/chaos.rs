//! Kills and restarts every part in a seeded order, while clients retry.
//!
//! The seed fixes the faults and each client's choices. How they interleave is up to the machine.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{
    Process, Stack, sleep_ms,
    traffic::{self, Allowances, Kind, Pace, Traffic},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Redis,
    Postgres,
    Service,
    Envoy,
}

impl Part {
    fn process(self, stack: &Stack) -> &Process {
        match self {
            Self::Redis => &stack.redis.process,
            Self::Postgres => &stack.postgres().process,
            Self::Service => &stack.service.process,
            Self::Envoy => &stack.envoy.process,
        }
    }

    async fn restart(self, stack: &Stack) {
        match self {
            Self::Redis => stack.redis.restart().await,
            Self::Postgres => stack.postgres().restart().await,
            Self::Service => stack.service.restart().await,
            Self::Envoy => stack.envoy.restart().await,
        }
    }
}

/// Goes on until each part has been killed, and `orders` keyed requests have been answered 201.
pub async fn run(pace: Pace, orders: usize) {
    println!("seed {}", pace.seed);
    let random = &mut StdRng::seed_from_u64(pace.seed);
    let stack = Stack::with_postgres(traffic::filter("1h")).await;
    let traffic = Traffic::start_at(&stack, pace).await;
    let answered = || {
        let tally = traffic.tally();
        tally.of(Kind::Order, "201") + tally.of(Kind::Order, "201 replayed")
    };

    let mut kills = BTreeMap::<Part, usize>::new();
    while kills.is_empty() || answered() < orders {
        let mut parts = [Part::Redis, Part::Postgres, Part::Service, Part::Envoy];
        parts.shuffle(random);
        for victims in parts.chunks(random.random_range(1..=2)) {
            sleep_ms(random.random_range(200..2000)).await;
            // Freezing a part before killing it leaves more of its work half done.
            victims.iter().for_each(|part| part.process(&stack).freeze());
            sleep_ms(random.random_range(0..4) * 200).await;
            victims.iter().for_each(|part| part.process(&stack).kill());
            sleep_ms(random.random_range(0..300)).await;
            for part in victims {
                part.restart(&stack).await;
                *kills.entry(*part).or_default() += 1;
            }
            traffic.sees(&[(Kind::Order, "201")]).await;
            println!("{:>9} answered; restarted {victims:?}", answered());
        }
    }
    traffic.judge_with(Allowances { refills: kills[&Part::Redis], envoy_ends: true }).await;
    let unknown =
        stack.postgres().number("select count(*) from weir.claims where state = 'running'");
    println!("kills: {kills:?}; keys left unknown: {}", unknown.await);
}
