//! Warnings that a flood cannot turn into a flood of log lines.

use std::{cell::RefCell, fmt, time::Duration};

use rustc_hash::FxHashMap;
use weir_core::time::Instant;

use crate::host::clock;

const REPEAT_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Warnings {
    last_by_topic: RefCell<FxHashMap<&'static str, Instant>>,
}

impl Warnings {
    /// Logs at most once in ten seconds on each topic.
    pub fn warn(&self, topic: &'static str, message: fmt::Arguments) {
        let (mut last_by_topic, now) = (self.last_by_topic.borrow_mut(), clock::now());
        if last_by_topic.get(topic).is_none_or(|&last| now.since(last) >= REPEAT_AFTER) {
            last_by_topic.insert(topic, now);
            log::warn!("weir: {message}");
        }
    }
}
