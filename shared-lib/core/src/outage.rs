//! Tells an outage from an overload.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    limits::Charge,
    wire::{Lane, Operation},
};

/// Asks whether one part of the store is at work, however busy it is.
///
/// The service says yes at once if that part has just served somebody. Otherwise it tries a write,
/// and fails the probe after [`Probe::STORE_TIMEOUT`]. A write that succeeds later still counts for
/// the next probe.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Probe {
    /// The counters in one shard, and with `wide` those in none. In a Cluster each has its own slot.
    Limits {
        shard: Option<u8>,
        wide: bool,
    },
    Registry,
    /// One collection of cached documents.
    Cache(String),
}

impl Probe {
    pub const WIDE_LIMITS: Self = Self::Limits { shard: None, wide: true };
    pub const STORE_TIMEOUT: Duration = Duration::from_millis(200);

    /// All that these charges need.
    pub fn of(charges: &[Charge]) -> Self {
        Self::Limits {
            shard: charges.iter().find_map(|charge| Some(charge.shard.as_ref()?.place)),
            wide: charges.iter().any(|charge| charge.shard.is_none()),
        }
    }
}

impl Operation for Probe {
    type Reply = ();
    const PATH: &'static str = "/v1/batch/probes";

    fn lane(&self) -> Lane {
        // Many at once, so that one frozen replica cannot hold them all.
        let lane = Lane::to(Self::PATH).with_small_replies().without_breaker();
        Lane { min_timeout: Duration::from_secs(2), max_in_flight: 64, ..lane }
    }
}
