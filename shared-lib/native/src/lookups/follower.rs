//! Follows one bloom's feed, and answers the freshness check.
//!
//! One task owns the copy. It gathers the checks that are waiting, reads the feed once, and only
//! then calls an id absent. So every row that was committed before a check arrived is known.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::{Instant, sleep_until},
};
use weir_core::lookups::{Check, Pages, PagesReply, Presence};

use super::{
    BloomManager,
    copy::{BloomCopy, MAX_READ_TIMEOUT, Read},
    invalidator::{Changes, Invalidator},
    missing::Missing,
    sweep::{SWEEP_EVERY, Sweep, Sweeps},
    upkeep::{LocalCopy, Upkeep, fill_ratio},
};
use crate::{Background, Result};

/// The least time between two of a replica's feed reads for checks, so under 200 a second.
const MIN_READ_INTERVAL: Duration = Duration::from_micros(5100);
const READ_TIMEOUT: Duration = Duration::from_secs(5);
const UPKEEP_EVERY: Duration = Duration::from_secs(1);
/// While the copy is good, a save that may fill Redis is not tried again at once.
const UPKEEP_AFTER_FAILURE: Duration = Duration::from_secs(5);
const MAX_QUEUED_JOBS: usize = 1024;

pub type Checked = Vec<(Presence, u64)>;

pub enum Job {
    Check(Vec<Check>, oneshot::Sender<Checked>),
    Pages(u32, oneshot::Sender<Option<PagesReply>>),
}

/// Spaces out the feed reads that checks ask for, over all of a replica's blooms.
#[derive(Clone)]
pub struct Pacer(Arc<Mutex<Instant>>);

impl Default for Pacer {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }
}

impl Pacer {
    async fn wait_for_turn(&self) {
        let mut next = self.0.lock().await;
        if *next > Instant::now() {
            sleep_until(*next).await;
        }
        *next = Instant::now() + MIN_READ_INTERVAL;
    }
}

pub struct Follower {
    manager: BloomManager,
    invalidator: Arc<Invalidator>,
    pacer: Pacer,
    save_every: Duration,
    /// The error says why there is no copy.
    copy: Result<BloomCopy, String>,
    missing: Missing,
    /// Checks that wait for the next read.
    waiting: Vec<(Vec<Check>, oneshot::Sender<Checked>)>,
    upkeep: Background<Result<Upkeep>>,
    last_read: Instant,
    /// Whether `last_read` was a read of this copy, and not of one that it replaced.
    has_read: bool,
    read_timeout: Duration,
}

impl Follower {
    pub fn start(
        manager: BloomManager,
        invalidator: Arc<Invalidator>,
        pacer: Pacer,
        sweeps: Sweeps,
        save_every: Duration,
    ) -> (mpsc::Sender<Job>, Background) {
        let (jobs, queue) = mpsc::channel(MAX_QUEUED_JOBS);
        let first = manager.clone();
        let follower = Self {
            manager,
            invalidator,
            pacer,
            save_every,
            copy: Err("the bloom is loading".to_owned()),
            missing: Missing::default(),
            waiting: Vec::new(),
            upkeep: Background::spawn(async move { first.upkeep(None, save_every).await }),
            last_read: Instant::now(),
            has_read: false,
            read_timeout: READ_TIMEOUT,
        };
        (jobs, Background::spawn(follower.run(queue, sweeps)))
    }

    async fn run(mut self, mut queue: mpsc::Receiver<Job>, mut sweeps: Sweeps) {
        loop {
            tokio::select! {
                Some(job) = queue.recv() => self.accept(job),
                done = &mut self.upkeep.0 => self.after_upkeep(done.unwrap_or(Ok(Upkeep::Nothing))),
                Ok(()) = sweeps.changed() => {
                    let sweep = sweeps.borrow_and_update().clone();
                    self.after_sweep(sweep.as_deref()).await;
                }
            }
            if !self.waiting.is_empty() {
                self.pacer.wait_for_turn().await;
                for _ in 0..queue.len() {
                    queue.try_recv().into_iter().for_each(|job| self.accept(job));
                }
                self.read_and_answer().await;
            }
        }
    }

    async fn after_sweep(&mut self, sweep: Option<&Sweep>) {
        // Checks are keeping this copy up to date.
        if self.has_read && self.last_read.elapsed() < SWEEP_EVERY / 2 {
            return;
        }
        if let (Some(Sweep { from, to, quiet }), Ok(copy)) = (sweep, &mut self.copy)
            && quiet.get(&self.manager.definition.id) == Some(&copy.state.signature)
            // The sweep says nothing about commits before `from`, so the copy must hold those.
            && self.has_read
            && (copy.state.cursor == from.cursor || self.last_read >= from.before)
        {
            copy.state.cursor.clone_from(&to.cursor);
            self.last_read = to.after;
            self.invalidator.push(Changes::default(), to.after);
            self.report(true);
        } else {
            self.read_and_answer().await;
        }
    }

    fn accept(&mut self, job: Job) {
        // A sender that has stopped waiting needs no reply.
        match job {
            Job::Pages(first, reply) => drop(reply.send(self.pages(first))),
            Job::Check(checks, reply) => {
                let answers = self.answer(&checks);
                let is_settled = |(check, (presence, _)): (&Check, &(Presence, u64))| match presence
                {
                    Presence::Maybe => check.missed.is_none(),
                    Presence::NotReady(_) => true,
                    Presence::Absent | Presence::Missing => false,
                };
                if checks.iter().zip(&answers).all(is_settled) {
                    drop(reply.send(answers));
                } else {
                    self.waiting.push((checks, reply));
                }
            }
        }
    }

    async fn read_and_answer(&mut self) {
        let waiting = std::mem::take(&mut self.waiting);
        let read = self.read(waiting.iter().flat_map(|(checks, _)| checks).collect()).await;
        for (checks, reply) in waiting {
            drop(reply.send(match &read {
                Ok(()) => self.answer(&checks),
                Err(error) => vec![(Presence::NotReady(error.to_string()), 0); checks.len()],
            }));
        }
        self.report(read.is_ok() && self.copy.is_ok());
    }

    fn report(&self, ready: bool) {
        let labels = self.manager.definition.labels();
        metrics::gauge!("weir_bloom_ready", &labels).set(u8::from(ready));
        metrics::gauge!("weir_feed_lag_seconds", &labels).set(self.last_read.elapsed());
    }

    async fn read(&mut self, checks: Vec<&Check>) -> Result<()> {
        let (Ok(copy), definition) = (&mut self.copy, &self.manager.definition) else {
            return Ok(());
        };
        // The table is asked first, so that the read below covers any insert that it missed.
        self.missing.verify(definition, &copy.bloom, &checks).await;
        let (began, mut changes) = (Instant::now(), Changes::default());
        let on_change = |id: &str, added: bool| {
            if added {
                self.missing.forget(id);
            }
            changes.add(id);
        };
        let read = copy.catch_up(definition, self.read_timeout, on_change).await;
        // Raise the timeout after a failure, or a large read would time out on every retry.
        self.read_timeout = match read {
            Ok(_) => READ_TIMEOUT,
            Err(_) => self.read_timeout.max(began.elapsed() * 2).min(MAX_READ_TIMEOUT),
        };
        match read {
            Ok(Read::CaughtUp) => (self.last_read, self.has_read) = (began, true),
            Ok(Read::Stale(reason)) => {
                self.set_not_ready(reason);
                return Ok(());
            }
            Err(error) => {
                self.invalidator.push(changes, self.last_read);
                return Err(error);
            }
        }
        self.invalidator.push(changes, began);
        Ok(())
    }

    fn answer(&mut self, checks: &[Check]) -> Checked {
        let kind = self.manager.definition.kind;
        let seed = self.copy.as_ref().map_or(0, |copy| copy.state.layout.seed);
        let presence = |check: &Check| match &self.copy {
            Err(reason) => Presence::NotReady(reason.clone()),
            Ok(_) if check.kind != kind => Presence::NotReady(format!(
                "the rule's `id` is {}, but the bloom's is {kind}",
                check.kind
            )),
            Ok(copy) if !copy.bloom.may_hold(check.id.as_bytes()) => Presence::Absent,
            Ok(_) if self.missing.holds(&check.id) => Presence::Missing,
            Ok(_) => Presence::Maybe,
        };
        checks.iter().map(presence).map(|presence| (presence, seed)).collect()
    }

    fn pages(&self, first: u32) -> Option<PagesReply> {
        let bloom = &self.copy.as_ref().ok()?.bloom;
        let rest = bloom.pages().get(first as usize..).unwrap_or_default();
        let run = rest.chunks(Pages::PER_REPLY).next().unwrap_or_default();
        Some(PagesReply { layout: bloom.layout(), pages: run.as_flattened().to_vec() })
    }

    fn after_upkeep(&mut self, done: Result<Upkeep>) {
        let (manager, mut pause) = (self.manager.clone(), UPKEEP_EVERY);
        match (done, &self.copy) {
            (Ok(Upkeep::Adopt(copy)), _) => {
                let (namespace, bloom) = (&manager.definition.namespace, &manager.definition.name);
                tracing::info!(%namespace, %bloom, ids = copy.state.ids, "the bloom is ready");
                // The new cursor skips changes that the old one had not reached.
                self.missing = Missing::default();
                self.invalidator.push(Changes::Everything, self.last_read);
                (self.copy, self.has_read) = (Ok(copy), false);
            }
            (Ok(Upkeep::Save), Ok(copy)) => {
                let copy = copy.clone();
                self.upkeep = Background::spawn(async move { manager.save(copy).await });
                return;
            }
            (Err(error), Err(_)) => self.set_not_ready(error.to_string()),
            (Err(error), Ok(_)) => {
                let (namespace, bloom) = (&manager.definition.namespace, &manager.definition.name);
                tracing::warn!(%namespace, %bloom, %error, "cannot save or rebuild the bloom");
                pause = UPKEEP_AFTER_FAILURE;
            }
            _ => {}
        }
        let local = self.copy.as_ref().ok().map(|copy| {
            let labels = manager.definition.labels();
            metrics::gauge!("weir_bloom_ids", &labels).set(copy.state.ids as f64);
            metrics::gauge!("weir_bloom_fill_ratio", &labels).set(fill_ratio(&copy.bloom));
            LocalCopy {
                seed: copy.state.layout.seed,
                outgrown: copy.is_outgrown(&manager.definition),
            }
        });
        let save_every = self.save_every;
        self.upkeep = Background::spawn(async move {
            tokio::time::sleep(pause).await;
            manager.upkeep(local, save_every).await
        });
    }

    fn set_not_ready(&mut self, reason: String) {
        if self.copy.as_ref().err() != Some(&reason) {
            let (namespace, bloom) =
                (&self.manager.definition.namespace, &self.manager.definition.name);
            tracing::warn!(%namespace, %bloom, reason, "the bloom is not ready, so every id passes");
        }
        self.copy = Err(reason);
    }
}
