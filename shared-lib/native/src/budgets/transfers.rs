//! Moves values to and from Redis a little at a time. Redis runs one command at once, so a long
//! one would hold up every limit.

use std::{pin::pin, sync::Arc, time::Duration};

use redis::{Cmd, FromRedisValue};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::LARGE_BYTES;
use crate::{Error, Redis, Result, grouped::in_groups};

/// The most that one script is given, unless that is a single value.
const SCRIPT_BYTES: usize = 1 << 20;
/// The large values that are under way at once, unless that is a single value.
const IN_FLIGHT_BYTES: usize = 2 << 20;
/// After this the next value goes ahead, so that a node that hangs does not stop the others.
const LONGEST_TURN: Duration = Duration::from_millis(100);
/// A read shares its batch with others, which wait for as long as it does.
const READ_WAIT: Duration = Duration::from_millis(25);

#[derive(Clone)]
pub struct Transfers {
    /// For everything but large values.
    pub redis: Redis,
    for_large: Redis,
    turns: Arc<Semaphore>,
}

impl From<Redis> for Transfers {
    fn from(redis: Redis) -> Self {
        let turns = Arc::new(Semaphore::new(IN_FLIGHT_BYTES));
        Self { for_large: redis.separate(), redis, turns }
    }
}

impl Transfers {
    /// Runs a command that reads one value of this size.
    pub async fn read<T: FromRedisValue>(&self, size: usize, command: Cmd) -> Result<T> {
        if size <= LARGE_BYTES {
            return self.redis.run(&command).await;
        }
        let turn = timeout(READ_WAIT, self.turn(size)).await.map_err(|_| Error::no_room())?;
        during(turn, self.for_large.run(&command)).await
    }

    /// Calls `run` with each large item alone, and with the others in groups that share a Cluster
    /// slot. It gives one output for each item.
    pub async fn write<I, O, F>(
        &self,
        items: Vec<I>,
        slot_and_size: impl Fn(&I) -> (u8, usize),
        run: impl Fn(Redis, Vec<I>) -> F,
    ) -> Vec<Result<O>>
    where
        F: Future<Output = Result<Vec<O>>>,
    {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        enum Group {
            Small { slot: u8, part: usize },
            Large { index: usize, size: usize },
        }

        let (mut grouped, mut small_bytes) = (Vec::new(), 0);
        for (index, item) in items.into_iter().enumerate() {
            let (slot, size) = slot_and_size(&item);
            let group = if size > LARGE_BYTES {
                Group::Large { index, size }
            } else {
                small_bytes += size;
                let slot = if self.redis.is_cluster() { slot } else { 0 };
                Group::Small { slot, part: small_bytes / SCRIPT_BYTES }
            };
            grouped.push((group, item));
        }
        let run = &run;
        let run_group = |group, items: Vec<(Group, I)>| async move {
            let items = items.into_iter().map(|(_, item)| item).collect();
            match group {
                Group::Small { .. } => run(self.redis.clone(), items).await,
                Group::Large { size, .. } => {
                    let turn = self.turn(size).await;
                    during(turn, run(self.for_large.clone(), items)).await
                }
            }
        };
        in_groups(grouped, |(group, _)| *group, run_group).await
    }

    async fn turn(&self, size: usize) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire_many(size.min(IN_FLIGHT_BYTES) as u32).await.ok()
    }
}

async fn during<T>(turn: Option<SemaphorePermit<'_>>, transfer: impl Future<Output = T>) -> T {
    let mut transfer = pin!(transfer);
    if let Ok(done) = timeout(LONGEST_TURN, &mut transfer).await {
        return done;
    }
    drop(turn);
    transfer.await
}
