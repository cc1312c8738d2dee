//! Tells the registry which devices are connected.
//!
//! A device is online while it has any connection. So when a client takes over its own session
//! through another proxy, it does not matter in which order the two proxies report.

use serde::{Deserialize, Serialize};

use crate::{
    Micros, SECOND,
    tags::registry::Find,
    wire::{Lane, Operation},
};

/// A connection that is not reported again within this time belongs to a proxy that has died.
pub const TERM: Micros = 30 * SECOND;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub client: Find,
    pub connection: [u8; 8],
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Opened,
    StillOpen,
    Closed,
}

impl Operation for Report {
    type Reply = ();
    const PATH: &'static str = "/v1/batch/presence";

    fn lane(&self) -> Lane {
        // One batch at a time, so that a connection's reports stay in order.
        Lane { max_in_flight: 1, ..Lane::to(Self::PATH).with_small_replies().in_background() }
    }
}
