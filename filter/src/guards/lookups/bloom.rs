//! The Envoy process's one copy of a bloom, in shared data.
//!
//! Each page starts with the seed of its build, so a rebuild can overwrite pages in place. The copy
//! may lag or have holes: that only sends more ids to the service.

use std::{cell::Cell, fmt::NumBuffer, rc::Rc, time::Duration};

use weir_core::{
    config::Name,
    lookups::{
        Pages, PagesReply,
        bloom::{Layout, PAGE_BYTES, Page},
    },
    time::Instant,
    wire,
};

use super::outcome::BloomOutcome;
use crate::{
    host::{
        clock,
        shared::{self, TimedLock},
    },
    runtime::Runtime,
};

/// How long one worker may take over a run of pages before another takes over the loading.
const LOAD_STEP_TIMEOUT: Duration = Duration::from_secs(12);
const LOAD_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// One worker's view of the copy.
pub struct LocalBloom {
    runtime: Rc<Runtime>,
    name: Name,
    key_prefix: String,
    max_pages: u32,
    layout: Cell<Option<Layout>>,
    /// A page that should be here was missing, or from another build.
    has_holes: Cell<bool>,
    next_load: Cell<Instant>,
}

impl LocalBloom {
    pub fn new(runtime: Rc<Runtime>, namespace: &str, name: Name, max_bytes: usize) -> Self {
        let (layout, has_holes, next_load) = Default::default();
        let key_prefix = ["weir/1/blooms/", namespace, "/", &name, "/"].concat();
        let max_pages = (max_bytes / (PAGE_BYTES + size_of::<u64>())) as u32;
        Self { runtime, name, key_prefix, max_pages, layout, has_holes, next_load }
    }

    pub fn holds(&self, id: &str) -> bool {
        if let Some(is_held) = self.layout.get().and_then(|layout| self.probe(layout, id)) {
            return is_held;
        }
        // Another worker may have loaded a newer build.
        self.layout.set(self.shared_layout());
        let is_held = self.layout.get().and_then(|layout| self.probe(layout, id));
        self.has_holes.set(is_held.is_none());
        is_held.unwrap_or(false)
    }

    /// `None` if the id's page is not here.
    fn probe(&self, layout: Layout, id: &str) -> Option<bool> {
        let spot = layout.locate(id.as_bytes());
        if spot.page >= self.max_pages {
            return Some(false);
        }
        let mut stored = shared::get(&self.page_key(spot.page));
        page_of(&mut stored, layout.seed).map(|page| spot.probes.are_in(page))
    }

    /// Adds an id that the service has and this copy may lack.
    pub fn insert(&self, id: &str, seed: u64) {
        let Some(layout) = self.layout.get().filter(|own| own.seed == seed) else { return };
        let spot = layout.locate(id.as_bytes());
        shared::update(&self.page_key(spot.page), |mut stored| {
            spot.probes.set_in(page_of(&mut stored, seed)?);
            Some(stored)
        });
    }

    /// Loads the build that the service has, unless it is here or another worker is loading it.
    pub fn catch_up(self: &Rc<Self>, seed: u64) {
        let is_current = self.layout.get().is_some_and(|own| own.seed == seed);
        if is_current && !self.has_holes.get() || clock::now() < self.next_load.get() {
            return;
        }
        self.has_holes.set(false);
        self.next_load.set(clock::now() + LOAD_AGAIN_AFTER);
        let (lock, bloom) = (TimedLock(self.key("lock")), self.clone());
        if lock.try_take(LOAD_STEP_TIMEOUT) {
            self.runtime.executor.spawn(async move {
                bloom.load(&lock).await;
                lock.hold_for(LOAD_AGAIN_AFTER);
            });
        }
    }

    /// Gives up if the service fails, or has begun another build.
    async fn load(&self, lock: &TimedLock) {
        let kept_pages = |layout: Layout| layout.pages.min(self.max_pages);
        let old_pages = self.shared_layout().map_or(0, kept_pages);
        let (mut next, mut loading) = (0, None);
        while loading.is_none_or(|layout| next < kept_pages(layout)) {
            let wanted = Pages { bloom: self.name.to_string(), first: next };
            let Ok(Some(PagesReply { layout, pages })) = self.runtime.ask(&wanted).await else {
                return;
            };
            let (pages, _cut_short) = pages.as_chunks::<PAGE_BYTES>();
            if pages.is_empty() || loading.replace(layout).is_some_and(|first| first != layout) {
                return;
            }
            if next == 0 {
                shared::set(&self.key("layout"), &wire::encode(&layout));
                self.layout.set(Some(layout));
                (layout.pages..old_pages)
                    .for_each(|unused| shared::set(&self.page_key(unused), &[]));
            }
            for page in pages.iter().take((self.max_pages - next) as usize) {
                shared::set(&self.page_key(next), &[&layout.seed.to_le_bytes()[..], page].concat());
                next += 1;
            }
            lock.hold_for(LOAD_STEP_TIMEOUT);
        }
        self.runtime.metrics.count(&self.name, BloomOutcome::Loaded);
    }

    fn shared_layout(&self) -> Option<Layout> {
        wire::decode(&shared::get(&self.key("layout"))).ok()
    }

    fn page_key(&self, page: u32) -> String {
        self.key(page.format_into(&mut NumBuffer::new()))
    }

    fn key(&self, part: &str) -> String {
        [&self.key_prefix, part].concat()
    }
}

/// The page in a stored value, if it is whole and of this build.
fn page_of(stored: &mut [u8], seed: u64) -> Option<&mut Page> {
    let (mark, page) = stored.split_first_chunk_mut()?;
    page.try_into().ok().filter(|_| u64::from_le_bytes(*mark) == seed)
}
