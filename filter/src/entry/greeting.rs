//! Asks the service once before any request does. A wrong address or token then shows at once, in
//! Envoy's log and to `weir doctor`.

use std::{
    ops::RangeInclusive,
    rc::{Rc, Weak},
    time::Duration,
};

use weir_core::outage::Probe;

use crate::runtime::Runtime;

const PAUSES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(2);
const KEEP_TRYING_FOR: Duration = Duration::from_secs(24 * 3600);

/// It stops trying once this is dropped.
pub struct Greeting(#[expect(dead_code, reason = "the task only asks whether it lives")] Rc<()>);

impl Greeting {
    pub fn start(runtime: &Rc<Runtime>) -> Self {
        let alive = Rc::new(());
        runtime.executor.spawn(greet(runtime.clone(), Rc::downgrade(&alive)));
        Self(alive)
    }
}

async fn greet(runtime: Rc<Runtime>, is_wanted: Weak<()>) {
    let (_resting, mut backoff) = (runtime.rest(), runtime.backoff(PAUSES, KEEP_TRYING_FOR));
    while backoff.wait().await
        && is_wanted.strong_count() > 0
        && runtime.ask(&Probe::WIDE_LIMITS).await.is_err()
    {}
}
