//! What the workers of one Envoy process share. Nothing here is ever freed, so callers use a
//! bounded set of keys.

use std::time::Duration;

use weir_core::time::Instant;

use super::{
    abi::{Status, Versioned, checked},
    clock,
    seam::host,
    undocumented::ONLY_IF_ABSENT,
};

/// A key that is absent reads as empty.
pub fn get(key: &str) -> Vec<u8> {
    read(key).map_or_default(|stored| stored.value)
}

pub fn set(key: &str, value: &[u8]) {
    checked("write shared data", host().set_shared_data(key, value, None));
}

/// Replaces a value atomically, unless `change` gives `None`. Says whether it did.
pub fn update(key: &str, mut change: impl FnMut(Vec<u8>) -> Option<Vec<u8>>) -> bool {
    loop {
        let Some(Versioned { value, version }) = read(key) else { return false };
        let Some(changed) = change(value) else { return false };
        // If another worker's write succeeded, the process as a whole makes progress.
        if let Some(is_written) = try_replace(key, &changed, version) {
            return is_written;
        }
    }
}

/// `None` if another worker has written since `version` was read.
pub fn try_replace(key: &str, value: &[u8], version: u32) -> Option<bool> {
    match host().set_shared_data(key, value, Some(version)) {
        Err(Status::CAS_MISMATCH) => None,
        written => Some(checked("write shared data", written).is_some()),
    }
}

pub fn read(key: &str) -> Option<Versioned> {
    let absent = Versioned { value: Vec::new(), version: ONLY_IF_ABSENT };
    checked("read shared data", host().shared_data(key)).map(|stored| stored.unwrap_or(absent))
}

/// A lock that ends by itself, in case its holder's VM is gone.
pub struct TimedLock(pub String);

impl TimedLock {
    pub fn try_take(&self, term: Duration) -> bool {
        let now = clock::now();
        update(&self.0, |held| (Self::end_of(held) <= now).then(|| Self::encode(now + term).into()))
    }

    pub fn is_held(&self) -> bool {
        Self::end_of(get(&self.0)) > clock::now()
    }

    /// Makes it end after `term`, whoever holds it.
    pub fn hold_for(&self, term: Duration) {
        set(&self.0, &Self::encode(clock::now() + term));
    }

    fn encode(end: Instant) -> [u8; 8] {
        end.as_micros().to_le_bytes()
    }

    fn end_of(stored: Vec<u8>) -> Instant {
        Instant::from_micros(stored.try_into().map_or(0, u64::from_le_bytes))
    }
}
