//! The Envoy process's one copy of a bloom, in shared data.
//!
//! Each page starts with the seed of its build, so a rebuild can overwrite pages in place. The copy
//! may lag or have holes: that only sends more ids to the service.

use std::rc::Rc;

use weir_core::{
    Micros, SECOND,
    lookups::{
        Pages, PagesReply,
        bloom::{Layout, PAGE_BYTES, Page},
    },
    wire,
};

use crate::{
    host::{self, shared},
    service::Lane,
    worker::Worker,
};

/// How long one worker may take over a run of pages before another takes over the loading.
const LOAD_STEP: Micros = 12 * SECOND;
const LOAD_AGAIN_AFTER: Micros = SECOND;

/// What a worker knows of the copy.
#[derive(Default)]
pub struct LocalState {
    layout: Option<Layout>,
    /// A page that should be here was missing, or from another build.
    has_holes: bool,
    next_load: Micros,
    pub not_ready_until: Micros,
}

pub struct Local<'w> {
    worker: &'w Rc<Worker>,
    name: &'w str,
}

impl<'w> Local<'w> {
    pub fn new(worker: &'w Rc<Worker>, name: &'w str) -> Self {
        Self { worker, name }
    }

    pub fn with_copy<T>(&self, act: impl FnOnce(&mut LocalState) -> T) -> T {
        let mut copies = self.worker.lookups.copies.borrow_mut();
        match copies.get_mut(self.name) {
            Some(copy) => act(copy),
            None => act(copies.entry(self.name.to_owned()).or_default()),
        }
    }

    pub fn holds(&self, id: &str) -> bool {
        let cached = self.with_copy(|copy| copy.layout);
        let look = |layout: Layout| {
            let spot = layout.locate(id.as_bytes());
            if spot.page >= self.most_pages() {
                return Some(false);
            }
            let mut stored = shared::get(&self.page_key(spot.page));
            page_of(&mut stored, layout.seed).map(|page| spot.probes.are_in(page))
        };
        cached.and_then(look).unwrap_or_else(|| {
            // Another worker may have loaded a newer build.
            let layout = self.shared_layout();
            let held = layout.and_then(look);
            self.with_copy(|copy| (copy.layout, copy.has_holes) = (layout, held.is_none()));
            held.unwrap_or(false)
        })
    }

    /// Adds an id that the service has and this copy may lack.
    pub fn learn(&self, id: &str, seed: u64) {
        let Some(layout) = self.with_copy(|copy| copy.layout).filter(|own| own.seed == seed) else {
            return;
        };
        let spot = layout.locate(id.as_bytes());
        shared::update(&self.page_key(spot.page), |mut stored| {
            spot.probes.set_in(page_of(&mut stored, seed)?);
            Some(stored)
        });
    }

    /// Loads the build that the service has, unless it is here or another worker is loading it.
    pub fn follow(&self, seed: u64) {
        let is_due = self.with_copy(|copy| {
            let wanted = copy.has_holes || copy.layout.is_none_or(|layout| layout.seed != seed);
            let is_due = wanted && copy.next_load <= host::now();
            if is_due {
                (copy.has_holes, copy.next_load) = (false, host::now() + LOAD_AGAIN_AFTER);
            }
            is_due
        });
        if is_due && shared::try_lock(&self.key("lock"), LOAD_STEP) {
            let (worker, name) = (self.worker.clone(), self.name.to_owned());
            self.worker.executor.spawn(async move {
                let bloom = Local::new(&worker, &name);
                bloom.load().await;
                shared::hold_lock_for(&bloom.key("lock"), LOAD_AGAIN_AFTER);
            });
        }
    }

    async fn load(&self) -> Option<()> {
        let old_pages = self.shared_layout().map_or(0, |old| old.pages.min(self.most_pages()));
        let (mut next, mut loading) = (0, None);
        while loading.is_none_or(|layout: Layout| next < layout.pages.min(self.most_pages())) {
            let wanted = Pages { bloom: self.name.to_owned(), first: next };
            let PagesReply { layout, pages } =
                self.worker.ask(Lane::Pages, &wanted).await.ok()??;
            let (pages, _cut_short) = pages.as_chunks::<PAGE_BYTES>();
            if pages.is_empty() || loading.replace(layout).is_some_and(|first| first != layout) {
                return None;
            }
            if next == 0 {
                shared::set(&self.key("layout"), &wire::encode(&layout));
                self.with_copy(|copy| copy.layout = Some(layout));
                (layout.pages..old_pages)
                    .for_each(|unused| shared::set(&self.page_key(unused), &[]));
            }
            for page in pages.iter().take((self.most_pages() - next) as usize) {
                shared::set(&self.page_key(next), &[&layout.seed.to_le_bytes()[..], page].concat());
                next += 1;
            }
            shared::hold_lock_for(&self.key("lock"), LOAD_STEP);
        }
        self.worker.metrics.count("bloom", self.name, "loaded");
        Some(())
    }

    fn shared_layout(&self) -> Option<Layout> {
        wire::decode(&shared::get(&self.key("layout"))).ok()
    }

    fn most_pages(&self) -> u32 {
        (self.worker.config.memory.bloom.0 / (PAGE_BYTES + size_of::<u64>())) as u32
    }

    fn page_key(&self, page: u32) -> String {
        self.key(itoa::Buffer::new().format(page))
    }

    fn key(&self, part: &str) -> String {
        ["weir/1/blooms/", &self.worker.config.namespace, "/", self.name, "/", part].concat()
    }
}

/// The page in a stored value, if it is whole and of this build.
fn page_of(stored: &mut [u8], seed: u64) -> Option<&mut Page> {
    let (mark, page) = stored.split_first_chunk_mut()?;
    page.try_into().ok().filter(|_| u64::from_le_bytes(*mark) == seed)
}
