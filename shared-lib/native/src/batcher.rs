//! Joins concurrent calls into one, so that they share a commit or a round trip. There is no timer:
//! an idle batcher runs a call at once, and a busy one gathers what arrives meanwhile.

use std::sync::Arc;

use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::{Background, Error, Result};

const MAX_IN_FLIGHT: usize = 2;
const MAX_QUEUED_CALLS: usize = 4096;
const TARGET_BATCH_ITEMS: usize = 512;
const TARGET_BATCH_BYTES: usize = 4 << 20;

struct Call<I, O> {
    items: Vec<I>,
    reply: oneshot::Sender<Result<Vec<O>>>,
}

pub struct Batcher<I, O> {
    calls: mpsc::Sender<Call<I, O>>,
    _task: Background,
}

impl<I: Send + 'static, O: Send + 'static> Batcher<I, O> {
    /// `run` gives one output for each item, in order.
    pub fn new<F>(bytes_of: fn(&I) -> usize, run: impl Fn(Vec<I>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Vec<O>>> + Send + 'static,
    {
        let (calls, mut queue) = mpsc::channel::<Call<I, O>>(MAX_QUEUED_CALLS);
        let permits = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
        let task = Background::spawn(async move {
            while let Ok(permit) = permits.clone().acquire_owned().await
                && let Some(first) = queue.recv().await
            {
                let (mut items, mut callers, mut bytes) = (Vec::new(), Vec::new(), 0);
                let mut next = Some(first);
                while let Some(call) = next {
                    if !call.reply.is_closed() {
                        bytes += call.items.iter().map(bytes_of).sum::<usize>();
                        callers.push((call.items.len(), call.reply));
                        items.extend(call.items);
                    }
                    let has_room = items.len() < TARGET_BATCH_ITEMS && bytes < TARGET_BATCH_BYTES;
                    next = has_room.then(|| queue.try_recv().ok()).flatten();
                }
                if !items.is_empty() {
                    let running = run(items);
                    tokio::spawn(async move {
                        distribute(running.await, callers);
                        drop(permit);
                    });
                }
            }
        });
        Self { calls, _task: task }
    }

    pub async fn run(&self, items: Vec<I>) -> Result<Vec<O>> {
        let (reply, replied) = oneshot::channel();
        let stopped = || Error::postgres("the runtime has stopped");
        self.calls.send(Call { items, reply }).await.map_err(|_| stopped())?;
        replied.await.map_err(|_| stopped())?
    }
}

type Caller<O> = (usize, oneshot::Sender<Result<Vec<O>>>);

fn distribute<O>(outputs: Result<Vec<O>>, callers: Vec<Caller<O>>) {
    let mut outputs = outputs.map(Vec::into_iter);
    for (count, reply) in callers {
        let own = outputs.as_mut().map(|rest| rest.take(count).collect());
        // The caller may have stopped waiting.
        let _ = reply.send(own.map_err(|error| error.clone()));
    }
}
