//! A bloom filter in pages. All of an id's bits lie in one page, so a lookup is one read.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128_with_seed;

/// Leaves room for a build's mark within a 4 KB allocation.
pub const PAGE_BYTES: usize = 4080;
const PAGE_BITS: u64 = PAGE_BYTES as u64 * 8;
const PROBES: usize = 16;
/// A new bloom has room for this many times the ids that it starts with.
const HEADROOM: f64 = 1.25;
/// About 2 GB, or 390 million ids at the default rate.
pub const MAX_PAGES: u32 = 1 << 19;

pub type Page = [u8; PAGE_BYTES];

/// What is needed to find an id's bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Random for each build, so it also names the build.
    pub seed: u64,
    pub pages: u32,
}

/// Where an id's bits are.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    pub page: u32,
    pub probes: Probes,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Probes(u64);

impl Layout {
    /// `None` if that takes more than [`MAX_PAGES`].
    pub fn sized_for(ids: u64, false_positive_rate: f64, seed: u64) -> Option<Self> {
        let pages = (ids as f64 * HEADROOM / ids_per_page(false_positive_rate)).ceil().max(4.0);
        (pages <= f64::from(MAX_PAGES)).then_some(Self { seed, pages: pages as u32 })
    }

    /// How many ids fit before the rate is exceeded.
    pub fn capacity(&self, false_positive_rate: f64) -> u64 {
        (f64::from(self.pages) * ids_per_page(false_positive_rate)) as u64
    }

    pub fn locate(&self, id: &[u8]) -> Spot {
        let hash = xxh3_128_with_seed(id, self.seed);
        let page = ((hash >> 64) * u128::from(self.pages)) >> 64;
        Spot { page: page as u32, probes: Probes(hash as u64) }
    }
}

fn ids_per_page(false_positive_rate: f64) -> f64 {
    let fill = false_positive_rate.powf(1.0 / PROBES as f64);
    -(1.0 - fill).ln() * PAGE_BITS as f64 / PROBES as f64
}

/// The chance that an absent id passes a bloom with this share of its bits set.
pub fn false_positive_rate(fill: f64) -> f64 {
    fill.powi(PROBES as i32)
}

impl Probes {
    /// Each probe is drawn afresh. Double hashing within so small a page would let many times
    /// more absent ids through.
    fn bits(self) -> impl Iterator<Item = (usize, u8)> {
        let words = (1..=PROBES as u64 / 4).map(move |round| {
            // SplitMix64.
            let word = self.0.wrapping_add(round.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            word ^ (word >> 31)
        });
        words.flat_map(|word| {
            [0, 16, 32, 48].map(|shift| {
                let bit = ((word >> shift & 0xffff) * PAGE_BITS) >> 16;
                ((bit / 8) as usize, 1 << (bit % 8))
            })
        })
    }

    pub fn are_in(self, page: &Page) -> bool {
        self.bits().all(|(byte, mask)| page.get(byte).is_none_or(|byte| byte & mask != 0))
    }

    pub fn set_in(self, page: &mut Page) {
        self.bits()
            .for_each(|(byte, mask)| page.get_mut(byte).into_iter().for_each(|b| *b |= mask));
    }
}

/// A whole bloom in memory.
#[derive(Clone)]
pub struct Bloom {
    layout: Layout,
    pages: Vec<Page>,
}

impl Bloom {
    pub fn empty(layout: Layout) -> Self {
        Self { layout, pages: vec![[0; PAGE_BYTES]; layout.pages as usize] }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn pages(&self) -> &[Page] {
        &self.pages
    }

    pub fn pages_mut(&mut self) -> &mut [Page] {
        &mut self.pages
    }

    pub fn may_hold(&self, id: &[u8]) -> bool {
        let spot = self.layout.locate(id);
        self.pages.get(spot.page as usize).is_none_or(|page| spot.probes.are_in(page))
    }

    /// Says whether the id was new.
    pub fn insert(&mut self, id: &[u8]) -> bool {
        let spot = self.layout.locate(id);
        let page = self.pages.get_mut(spot.page as usize).filter(|page| !spot.probes.are_in(page));
        page.map(|page| spot.probes.set_in(page)).is_some()
    }
}

/// Fills a bloom with many ids. It gathers each page's ids and sets them together, so that a page
/// is fetched into the CPU's cache once for many ids.
pub struct Loader {
    bloom: Bloom,
    waiting: Vec<Vec<Probes>>,
}

impl Loader {
    const GATHER: usize = 64;

    pub fn new(layout: Layout) -> Self {
        Self { bloom: Bloom::empty(layout), waiting: vec![Vec::new(); layout.pages as usize] }
    }

    pub fn add(&mut self, spot: Spot) {
        let index = spot.page as usize;
        if let Some((waiting, page)) =
            self.waiting.get_mut(index).zip(self.bloom.pages.get_mut(index))
        {
            waiting.push(spot.probes);
            if waiting.len() == Self::GATHER {
                waiting.drain(..).for_each(|probes| probes.set_in(page));
            }
        }
    }

    pub fn finish(mut self) -> Bloom {
        for (waiting, page) in self.waiting.into_iter().zip(&mut self.bloom.pages) {
            waiting.into_iter().for_each(|probes| probes.set_in(page));
        }
        self.bloom
    }
}
