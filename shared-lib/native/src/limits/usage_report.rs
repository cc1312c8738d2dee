//! Reads what keys have used of calendar quotas, for billing.

use weir_core::{Micros, tags::Label};

use crate::{DurableStore, Result};

/// Covers the period that `at` lies in, and the one before.
pub struct UsageReport<'r> {
    pub store: &'r DurableStore,
    pub namespace: &'r str,
    /// `None` for every quota.
    pub limit: Option<&'r str>,
    pub at: Micros,
}

/// What one key has used in one period.
#[derive(Clone, Debug)]
pub struct PeriodUsage {
    pub limit: String,
    pub subject: Vec<Label>,
    pub starts: Micros,
    pub ends: Micros,
    pub is_current: bool,
    pub used: u64,
    pub max: u64,
    key: Vec<u8>,
}

impl UsageReport<'_> {
    /// The names of the tags that the rows of [`Self::page`] have.
    pub async fn tags(&self) -> Result<Vec<String>> {
        let Self { store, namespace, limit, at } = *self;
        let sql = "select distinct unnest(string_to_array(tags, ' ')) from (
                       select distinct tags from weir.usage
                       where namespace = $1 and limit_name = coalesce($2, limit_name) and next_ends > $3
                   ) as named order by 1";
        let rows = store.query(sql, &[&namespace, &limit, &(at as i64)]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// `after` is the last row of the page before. An empty page is the last.
    pub async fn page(&self, after: Option<&PeriodUsage>) -> Result<Vec<PeriodUsage>> {
        let Self { store, namespace, limit, at } = *self;
        let sql = "select limit_name, subject, starts, ends, greatest(highest, summed), max, key from weir.usage
                   where namespace = $1 and limit_name = coalesce($2, limit_name) and next_ends > $3
                       and (limit_name, ends, key) > ($4, $5, $6)
                   order by limit_name, ends, key limit 5000";
        let (name, ends, key) =
            after.map_or(("", 0, &[][..]), |it| (&it.limit, it.ends as i64, &it.key));
        let rows =
            store.query(sql, &[&namespace, &limit, &(at as i64), &name, &ends, &key]).await?;
        let usage = |row: &tokio_postgres::Row| {
            let [starts, ends, used, max] =
                [2, 3, 4, 5].map(|column| row.get::<_, i64>(column) as u64);
            let subject = serde_json::from_slice(row.get(1)).unwrap_or_default();
            PeriodUsage {
                limit: row.get(0),
                subject,
                starts,
                ends,
                is_current: ends > at,
                used,
                max,
                key: row.get(6),
            }
        };
        Ok(rows.iter().map(usage).collect())
    }
}
