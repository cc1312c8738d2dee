//! What the workers of one Envoy process share. Nothing here is ever freed, so callers use a
//! bounded set of keys.

use std::cell::RefCell;

use proxy_wasm::hostcalls;

/// Matches no stored value, so a write with it succeeds only if the key is still absent.
const ONLY_IF_ABSENT: u32 = u32::MAX;

pub fn get(key: &str) -> Vec<u8> {
    hostcalls::get_shared_data(key).ok().and_then(|(value, _)| value).unwrap_or_default()
}

pub fn set(key: &str, value: &[u8]) {
    let _ = hostcalls::set_shared_data(key, Some(value), None);
}

/// Replaces a value atomically, unless `change` gives `None`. Says whether it did.
pub fn update(key: &str, mut change: impl FnMut(Vec<u8>) -> Option<Vec<u8>>) -> bool {
    // A write fails only because another worker's succeeded, so this ends.
    loop {
        let Ok((old, version)) = hostcalls::get_shared_data(key) else { return false };
        let Some(new) = change(old.unwrap_or_default()) else { return false };
        if hostcalls::set_shared_data(key, Some(&new), version.or(Some(ONLY_IF_ABSENT))).is_ok() {
            return true;
        }
    }
}

/// Takes a lock that ends by itself, in case its holder's VM is gone.
pub fn try_lock(key: &str, life: weir_core::Micros) -> bool {
    let now = super::now();
    update(key, |held| {
        let until = held.try_into().map_or(0, u64::from_le_bytes);
        (until <= now).then(|| (now + life).to_le_bytes().to_vec())
    })
}

pub fn is_locked(key: &str) -> bool {
    get(key).try_into().map_or(0, u64::from_le_bytes) > super::now()
}

/// Makes a lock that is held end after `life`, which may be zero.
pub fn hold_lock_for(key: &str, life: weir_core::Micros) {
    set(key, &if life == 0 { 0 } else { super::now() + life }.to_le_bytes());
}

thread_local! {
    static SPARE_QUEUES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Calls the root context back at the end of this turn of Envoy's event loop, with no timer. It is
/// a shared queue that only this root has registered.
pub struct Doorbell {
    name: String,
    queue: u32,
}

impl Doorbell {
    pub fn new() -> Option<Self> {
        // Queues cannot be deleted, so a new config takes over an old one's.
        let fresh = || Some(format!("weir/{:x}", super::random()?));
        let name = SPARE_QUEUES.with_borrow_mut(Vec::pop).or_else(fresh)?;
        Some(Self { queue: hostcalls::register_shared_queue(&name).ok()?, name })
    }

    pub fn ring(&self) {
        let _ = hostcalls::enqueue_shared_queue(self.queue, None);
        // The callback is already posted, so the queue need not hold anything.
        let _ = hostcalls::dequeue_shared_queue(self.queue);
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        SPARE_QUEUES.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.name)));
    }
}
