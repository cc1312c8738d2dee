//! What the device registry is asked, and what it answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::wire::{Lane, Operation};

/// The longest id or tag value.
pub const MAX_TEXT_BYTES: usize = 256;
/// The maximum number of tag groups on one device.
pub const MAX_GROUPS: usize = 32;
/// Groups that every device has, and that cannot be set.
pub const RESERVED_GROUPS: [&str; 2] = ["device", "presence"];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Find {
    Client(String),
    Device(String),
}

impl Find {
    pub fn id(&self) -> &str {
        let (Self::Client(id) | Self::Device(id)) = self;
        id
    }
}

impl Operation for Find {
    type Reply = Option<Device>;
    const PATH: &'static str = "/v1/batch/devices";
    const IS_READ: bool = true;

    fn lane(&self) -> Lane {
        Lane::to(Self::PATH).with_small_replies().without_breaker()
    }
}

/// Asks which devices have changed, so that a proxy can go on trusting its copies of the others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// The last reply's, or empty.
    pub cursor: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changed {
    pub cursor: String,
    /// The [`id_hash`] of each. `None` if any device may have changed.
    pub devices: Option<Vec<u32>>,
}

pub fn id_hash(device: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(device.as_bytes()) as u32
}

impl Operation for Changes {
    type Reply = Changed;
    const PATH: &'static str = "/v1/batch/changes";
    const IS_READ: bool = true;

    fn lane(&self) -> Lane {
        Lane::to(Self::PATH).in_background()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub id: String,
    /// One value in each group, such as `factory` = `shanghai`.
    pub tags: BTreeMap<String, String>,
    pub online: bool,
}

impl Device {
    pub fn tag(&self, group: &str) -> Option<&str> {
        match group {
            "device" => Some(&self.id),
            "presence" => Some(if self.online { "online" } else { "offline" }),
            _ => self.tags.get(group).map(String::as_str),
        }
    }
}
