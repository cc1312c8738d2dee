//! Work that goes on for as long as its owner lives.

use std::time::Duration;

use tokio::task::JoinHandle;

use crate::Result;

/// A task that stops when this is dropped.
#[must_use = "the task stops when this is dropped"]
pub struct Background<T = ()>(pub(crate) JoinHandle<T>);

impl<T: Send + 'static> Background<T> {
    pub(crate) fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }
}

impl Background {
    /// As [`Self::every`], for a job on something that is shared.
    pub(crate) fn on<S: Clone + Send + 'static, F: Future<Output = Result<()>> + Send>(
        shared: &S,
        pause: Duration,
        what: &'static str,
        job: impl Fn(S) -> F + Send + 'static,
    ) -> Self {
        let shared = shared.clone();
        Self::every(pause, what, move || job(shared.clone()))
    }

    /// Runs `job` again and again, with a pause between. A repeated error is logged once.
    pub(crate) fn every<F>(
        pause: Duration,
        what: &'static str,
        mut job: impl FnMut() -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<()>> + Send,
    {
        Self::spawn(async move {
            let mut last = Ok(());
            loop {
                let result = job().await;
                if let Err(error) = &result
                    && result != last
                {
                    tracing::warn!(%error, "cannot {what}");
                }
                last = result;
                tokio::time::sleep(pause).await;
            }
        })
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
