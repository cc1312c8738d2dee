//! Runs the worker's tasks.
//!
//! Envoy lets a stream's callback act only on that stream. So such a callback polls just its own
//! task, and any other that becomes ready waits for the root context.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
};

use rustc_hash::FxHashMap;

use crate::host::abi::ContextId;

/// A request's task has its stream's id. Other tasks count up from above those.
type TaskId = u64;
type Ready = Arc<Mutex<VecDeque<TaskId>>>;

struct Task {
    future: Pin<Box<dyn Future<Output = ()>>>,
    waker: Waker,
}

struct TaskWaker(TaskId, Ready);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.1.lock().into_iter().for_each(|mut ready| ready.push_back(self.0));
    }
}

#[derive(Default)]
pub struct Executor {
    tasks: RefCell<FxHashMap<TaskId, Task>>,
    ready: Ready,
    spawned: Cell<u64>,
}

impl Executor {
    /// Adds a request's task, for its stream's callbacks to poll.
    pub fn add_stream_task(&self, stream: ContextId, future: impl Future<Output = ()> + 'static) {
        self.insert(stream.into(), Box::pin(future));
    }

    /// Starts a task that belongs to no stream. It first runs in the root context.
    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) {
        self.spawned.update(|count| count + 1);
        self.insert(TaskId::from(ContextId::MAX) + self.spawned.get(), Box::pin(future)).wake();
    }

    fn insert(&self, id: TaskId, future: Pin<Box<dyn Future<Output = ()>>>) -> Waker {
        let waker = Waker::from(Arc::new(TaskWaker(id, self.ready.clone())));
        self.tasks.borrow_mut().insert(id, Task { future, waker: waker.clone() });
        waker
    }

    pub fn poll_stream_task(&self, stream: ContextId) {
        self.poll(stream.into());
    }

    fn poll(&self, id: TaskId) {
        // It leaves the map while it runs, so that it can spawn others.
        let Some(mut task) = self.tasks.borrow_mut().remove(&id) else { return };
        if task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_pending() {
            self.tasks.borrow_mut().insert(id, task);
        }
    }

    /// Polls the tasks that are ready. Each stream's task uses up one of `turns`.
    pub(super) fn run_ready(&self, turns: &mut usize) {
        let next = || self.ready.lock().ok()?.pop_front();
        while *turns > 0
            && let Some(id) = next()
        {
            *turns -= usize::from(id <= TaskId::from(ContextId::MAX));
            self.poll(id);
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        self.ready.lock().is_ok_and(|ready| !ready.is_empty())
    }

    pub fn task_count(&self) -> usize {
        self.tasks.borrow().len()
    }

    /// Tasks hold the runtime that holds them, so it is freed only after this.
    pub fn cancel_all(&self) {
        // One that is dropped may spawn another, to settle what it held.
        while self.task_count() > 0 {
            drop(self.tasks.take());
        }
    }
}

/// Lets the other tasks run, and in time Envoy's other work.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|task| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
