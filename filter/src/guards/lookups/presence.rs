//! Finds out whether an id may exist.
//!
//! This proxy's copy of a bloom can only let a request pass. Whatever it lacks goes to the service,
//! whose freshness check alone can refuse.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use rustc_hash::FxHashMap;
use weir_core::{
    config::{LookupRule, Name, Policy},
    digest::{Digest, Hasher, ShortDigest},
    lookups::{Check, Presence},
    lru::Lru,
    time::Instant,
};

use super::{bloom::LocalBloom, outcome::LookupOutcome};
use crate::{host::clock, runtime::Runtime};

const SUSPECTS_BYTES: usize = 4 << 20;
/// A bloom that is not ready is not asked again for this long.
const NOT_READY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existence {
    /// The rule has no bloom.
    Unchecked,
    NotReady,
    Maybe,
    /// With the way in which that is known.
    Absent(LookupOutcome),
}

struct Bloom {
    copy: Rc<LocalBloom>,
    not_ready_until: Cell<Instant>,
}

pub struct Checker {
    runtime: Rc<Runtime>,
    blooms: FxHashMap<Name, Bloom>,
    /// Ids that the application did not find. That is a hint to ask the service, and no more.
    suspects: RefCell<Lru<ShortDigest, ()>>,
}

impl Checker {
    pub fn new(runtime: Rc<Runtime>, config: &Policy) -> Self {
        let mut blooms = FxHashMap::default();
        for name in config.lookups.iter().filter_map(|rule| rule.bloom.as_ref()) {
            let max_bytes = config.memory.bloom.0;
            let copy = LocalBloom::new(runtime.clone(), &config.namespace, name.clone(), max_bytes);
            blooms.insert(
                name.clone(),
                Bloom { copy: copy.into(), not_ready_until: Cell::default() },
            );
        }
        Self { runtime, blooms, suspects: Lru::new(SUSPECTS_BYTES).into() }
    }

    /// Whether [`Self::check`] would let the id pass with no trip.
    pub fn passes_at_once(&self, rule: &LookupRule, id: &str) -> bool {
        let bloom = rule.bloom.as_ref().and_then(|name| self.blooms.get(name));
        bloom.is_none_or(|bloom| self.find_suspect(rule, id).is_none() && bloom.copy.holds(id))
    }

    pub async fn check(&self, rule: &LookupRule, id: &str) -> Existence {
        let named = rule.bloom.as_ref().and_then(|name| self.blooms.get_key_value(name));
        let Some((name, Bloom { copy, not_ready_until })) = named else {
            return Existence::Unchecked;
        };
        let suspect = self.find_suspect(rule, id);
        if suspect.is_none() && copy.holds(id) {
            return Existence::Maybe;
        }
        if not_ready_until.get() > clock::now() {
            return Existence::NotReady;
        }

        let missed = suspect.and(rule.cache_missing).map(|ttl| ttl.micros());
        let check = Check { bloom: name.to_string(), kind: rule.id, id: id.to_owned(), missed };
        let Ok((presence, seed)) = self.runtime.ask(&check).await else {
            return Existence::NotReady;
        };
        let existence = match presence {
            Presence::Absent => Existence::Absent(LookupOutcome::Absent),
            Presence::Missing => Existence::Absent(LookupOutcome::RememberedMissing),
            Presence::Maybe => {
                suspect.and_then(|digest| self.suspects.borrow_mut().remove(&digest));
                copy.insert(id, seed);
                Existence::Maybe
            }
            Presence::NotReady(reason) => {
                let message = format_args!("the bloom `{name}` is not ready: {reason:?}");
                self.runtime.warn("bloom", message);
                not_ready_until.set(clock::now() + NOT_READY_PAUSE);
                return Existence::NotReady;
            }
        };
        copy.catch_up(seed);
        existence
    }

    /// Notes an id that passed the bloom, and that the application did not find.
    pub fn suspect(&self, rule: &LookupRule, id: &str) {
        self.suspects.borrow_mut().insert(id_digest(rule, id).short(), (), 0);
    }

    fn find_suspect(&self, rule: &LookupRule, id: &str) -> Option<ShortDigest> {
        let mut suspects = self.suspects.borrow_mut();
        // The usual case costs no hash.
        let digest = (!suspects.is_empty()).then(|| id_digest(rule, id).short())?;
        suspects.get(&digest).map(|()| digest)
    }
}

pub fn id_digest(rule: &LookupRule, id: &str) -> Digest {
    Hasher::new("id").part(&**rule.collection()).part(id).finish()
}
