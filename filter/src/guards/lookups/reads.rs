//! Reads of the cache, which may begin while a request still waits for its limits.

use std::rc::Rc;

use futures_channel::oneshot;
use weir_core::{
    Micros,
    lookups::{CacheEntry, CacheRead, CacheWrite, Cached, Fill, Version},
};

use crate::runtime::Runtime;

pub enum Reply {
    Hit {
        answer: Vec<u8>,
        age: Micros,
    },
    Miss(Filler),
    /// Another request is asking the application.
    Filling,
    Bypass,
}

/// The turn to fill the cache. Others wait on it, so it ends when it is dropped.
pub struct Filler {
    runtime: Rc<Runtime>,
    entry: CacheEntry,
    version: Version,
    fill: Fill,
}

impl Filler {
    pub fn finish(mut self, fill: Fill) {
        self.fill = fill;
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        let (runtime, fill) =
            (self.runtime.clone(), std::mem::replace(&mut self.fill, Fill::Abandoned));
        let finish = CacheWrite::Finish { entry: self.entry.clone(), version: self.version, fill };
        // If this is lost, the next request to wait takes over in a few seconds.
        self.runtime.executor.spawn(async move { runtime.ask(&finish).await.unwrap_or(()) });
    }
}

/// A read that was sent before its request was admitted.
pub struct ReadAhead {
    read: Box<CacheRead>,
    reply: oneshot::Receiver<Reply>,
}

impl ReadAhead {
    /// It has a task of its own, so that a miss is ended even if the request is refused first.
    pub fn start(runtime: &Rc<Runtime>, read: CacheRead) -> Self {
        let (sender, reply) = oneshot::channel();
        let (own, sent) = (runtime.clone(), read.clone());
        runtime.executor.spawn(async move { drop(sender.send(ask(&own, &sent, None).await)) });
        Self { read: read.into(), reply }
    }
}

/// Asks the service, unless this very read was sent `ahead`.
pub async fn ask(runtime: &Rc<Runtime>, read: &CacheRead, ahead: Option<ReadAhead>) -> Reply {
    if let Some(ahead) = ahead.filter(|ahead| *ahead.read == *read) {
        return ahead.reply.await.unwrap_or(Reply::Bypass);
    }
    match runtime.ask(read).await {
        Ok(Cached::Hit { answer, age }) => Reply::Hit { answer, age },
        Ok(Cached::Miss(version)) => {
            let (runtime, entry) = (runtime.clone(), read.entry.clone());
            Reply::Miss(Filler { runtime, entry, version, fill: Fill::Abandoned })
        }
        Ok(Cached::Filling) => Reply::Filling,
        Ok(Cached::Bypass) | Err(_) => Reply::Bypass,
    }
}
