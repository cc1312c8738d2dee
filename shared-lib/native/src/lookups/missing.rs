//! Ids that the bloom holds but the table does not: deleted rows, and false positives.

use tokio::time::Instant;
use weir_core::{
    lookups::{Check, IdKind, bloom::Bloom},
    lru::Lru,
};

use super::{Definition, jittered};

const BUDGET_BYTES: usize = 16 << 20;
const MAX_VERIFIED_IDS: usize = 1000;

/// Each id with the time when it is forgotten.
pub struct Missing(Lru<String, Instant>);

impl Default for Missing {
    fn default() -> Self {
        Self(Lru::new(BUDGET_BYTES))
    }
}

impl Missing {
    pub fn holds(&mut self, id: &str) -> bool {
        !self.0.is_empty() && self.0.get(id).is_some_and(|until| *until > Instant::now())
    }

    pub fn forget(&mut self, id: &str) {
        self.0.remove(id);
    }

    /// Looks in the table for the ids that the application did not find, and remembers those that
    /// are not there. The application's 404 alone proves nothing: it may be about permissions.
    pub async fn verify(&mut self, definition: &Definition, bloom: &Bloom, checks: &[&Check]) {
        let fits_the_column = |check: &Check| {
            check.kind == definition.kind
                && (check.kind != IdKind::Integer || check.id.parse::<i64>().is_ok())
        };
        let suspects: Vec<(&str, u64)> = checks
            .iter()
            .filter(|check| check.missed.is_some() && fits_the_column(check))
            .filter(|check| bloom.may_hold(check.id.as_bytes()) && !self.holds(&check.id))
            .filter_map(|check| Some((check.id.as_str(), check.missed?)))
            .take(MAX_VERIFIED_IDS)
            .collect();
        if suspects.is_empty() {
            return;
        }
        let ids: Vec<&str> = suspects.iter().map(|(id, _)| *id).collect();
        let sql = "select weir.existing_ids($1, $2)";
        // If the table cannot be asked, these ids go on to the application.
        let Ok(rows) = definition.source.query(sql, &[&definition.id, &ids]).await else { return };
        let existing: std::collections::HashSet<&str> = rows.iter().map(|row| row.get(0)).collect();
        for (id, ttl) in suspects.into_iter().filter(|(id, _)| !existing.contains(id)) {
            self.0.insert(id.to_owned(), Instant::now() + jittered(ttl), id.len());
        }
    }
}
