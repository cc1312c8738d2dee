//! Keeps what each key has used of a calendar quota in Postgres.
//!
//! Each replica saves the highest count that it has seen, and adds what it has itself spent to a
//! sum. The first falls short when Redis loses data, the second when a replica dies, and neither is
//! ever too high. So the greater stands.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use weir_core::{Micros, digest::ShortDigest, limits::Charge, tags::describe};

use super::script::{Count, Saved, period};
use crate::{
    DurableStore, Name, Result, lock,
    stores::{now, postgres::Parameter, redis::to_json},
};

pub const SAVE_EVERY: Duration = Duration::from_secs(2);
/// While Postgres is down, further keys wait for their next request to be saved.
const MAX_UNSAVED: usize = 1 << 19;
const ROWS_PER_STATEMENT: usize = 5000;
/// After a failure, requests do not wait for Postgres for this long.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// The namespace, the counter, and when the period ends.
type RowId = (Name, ShortDigest, Micros);

#[derive(Clone)]
struct Row {
    charge: Charge,
    count: Count,
}

/// One statement's rows, under an id that makes it harmless twice.
type Save = (i64, Vec<(RowId, Row)>);

/// A counter that Postgres has more of than Redis had.
pub struct Behind {
    pub namespace: Name,
    pub charge: Charge,
    pub ends: Micros,
    pub used: u64,
}

pub struct Usage {
    store: DurableStore,
    unsaved: Mutex<HashMap<RowId, Row>>,
    /// It may have been applied.
    failed: tokio::sync::Mutex<Option<Save>>,
    last_failure: Mutex<Option<Instant>>,
}

/// What Postgres has of some counters. `None` if it did not answer.
pub struct LookedUp(Option<HashMap<ShortDigest, u64>>);

impl LookedUp {
    pub fn of(&self, charge: &Charge) -> Saved {
        let used =
            |saved: &HashMap<_, _>| Saved::Used(saved.get(&charge.key).copied().unwrap_or(0));
        self.0.as_ref().map_or(Saved::Unavailable, used)
    }
}

fn row_id(namespace: &Name, charge: &Charge, at: Micros) -> Option<RowId> {
    Some((namespace.clone(), charge.key, period(charge, at)?.ok()?.end))
}

impl Usage {
    pub fn new(store: DurableStore) -> Self {
        Self {
            store,
            unsaved: Mutex::default(),
            failed: None.into(),
            last_failure: Mutex::default(),
        }
    }

    pub fn note<'c>(
        &self,
        namespace: &Name,
        at: Micros,
        counts: impl Iterator<Item = (&'c Charge, Count)>,
    ) {
        for (charge, count) in counts {
            row_id(namespace, charge, at).inspect(|id| self.keep(id.clone(), charge, count));
        }
    }

    fn keep(&self, id: RowId, charge: &Charge, count: Count) {
        let mut unsaved = lock(&self.unsaved);
        if let Some(row) = unsaved.get_mut(&id) {
            (row.count.used, row.charge.quota) = (row.count.used.max(count.used), charge.quota);
            row.count.spent += count.spent;
        } else if unsaved.len() < MAX_UNSAVED && count.used > 0 {
            unsaved.insert(id, Row { charge: charge.clone(), count });
        }
    }

    /// Gives up when `deadline` ends.
    pub async fn look_up(
        &self,
        namespace: &Name,
        charges: Vec<&Charge>,
        at: Micros,
        deadline: impl Future<Output = ()>,
    ) -> LookedUp {
        if lock(&self.last_failure).is_some_and(|at| at.elapsed() < LOOK_AGAIN_AFTER) {
            return LookedUp(None);
        }
        let wanted = charges.iter().filter_map(|it| Some((&*it.limit, row_id(namespace, it, at)?)));
        let (limits, ids): (Vec<&str>, Vec<RowId>) = wanted.unzip();
        let unsaved = |id: &RowId| Some((id.1, lock(&self.unsaved).get(id)?.count.used));
        let mut counts: HashMap<_, _> = ids.iter().filter_map(unsaved).collect();

        let (ends, keys): (Vec<_>, Vec<_>) =
            ids.iter().map(|(_, key, ends)| (*ends as i64, &key[..])).unzip();
        // `offset 0` has each row looked up alone, whatever the statistics say.
        let sql = "select wanted.key, used from unnest($2, $3, $4) as wanted (name, ends, key), lateral (
                       select greatest(highest, summed) as used from weir.usage
                       where (namespace, limit_name, ends, key) = ($1, wanted.name, wanted.ends, wanted.key)
                       offset 0
                   ) as saved";
        let namespace = &**namespace;
        let rows = tokio::select! {
            rows = async { self.store.query(sql, &[&namespace, &limits, &ends, &keys]).await } => rows.ok(),
            () = deadline => None,
        };
        let Some(rows) = rows else {
            *lock(&self.last_failure) = Some(Instant::now());
            return LookedUp(None);
        };
        for row in rows {
            let count =
                counts.entry(row.get::<_, &[u8]>(0).try_into().unwrap_or_default()).or_default();
            *count = (row.get::<_, i64>(1) as u64).max(*count);
        }
        LookedUp(Some(counts))
    }

    /// Rows stay in memory until they are written, because a restore may need them meanwhile.
    pub async fn save(&self) -> Result<Vec<Behind>> {
        let mut failed = self.failed.lock().await;
        let mut behind = self.finish(&mut failed).await?;
        let mut rows = Vec::from_iter(lock(&self.unsaved).clone());
        // In one order, so that two replicas never wait for each other.
        rows.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        for rows in rows.chunks(ROWS_PER_STATEMENT) {
            *failed = Some((rand::random(), rows.into()));
            behind.extend(self.finish(&mut failed).await?);
        }
        Ok(behind)
    }

    /// Leaves the save in its place unless it succeeds.
    async fn finish(&self, place: &mut Option<Save>) -> Result<Vec<Behind>> {
        let Some(save) = place else { return Ok(Vec::new()) };
        self.store.migrate().await?;
        let (behind, mut unsaved) = (self.upsert(save).await?, lock(&self.unsaved));
        for (id, saved) in place.take().into_iter().flat_map(|(_, rows)| rows) {
            let Some(Row { count, .. }) = unsaved.get_mut(&id) else { continue };
            count.spent -= saved.count.spent;
            if (count.used, count.spent) == (saved.count.used, 0) {
                unsaved.remove(&id);
            }
        }
        Ok(behind)
    }

    /// Sets a key's use in this period to nothing.
    pub async fn clear(&self, namespace: &Name, charge: &Charge) -> Result<()> {
        let Some((_, key, ends)) = row_id(namespace, charge, now()) else { return Ok(()) };
        let sql =
            "delete from weir.usage where (namespace, limit_name, ends, key) = ($1, $2, $3, $4)";
        self.store.migrate().await?;
        self.store
            .query(sql, &[&&**namespace, &&*charge.limit, &(ends as i64), &&key[..]])
            .await
            .map(drop)
    }

    async fn upsert(&self, (save_id, rows): &Save) -> Result<Vec<Behind>> {
        let numbers = |number: &dyn Fn(&RowId, &Row) -> u64| {
            Vec::from_iter(rows.iter().map(|(id, row)| number(id, row) as i64))
        };
        let around = |row: &Row, at| period(&row.charge, at).and_then(Result::ok).unwrap_or(at..at);
        let (ends, counts) = (numbers(&|id, _| id.2), numbers(&|_, row| row.count.used));
        let spent = numbers(&|_, row| row.count.spent);
        let starts = numbers(&|id, row| around(row, id.2 - 1).start);
        let next_ends = numbers(&|id, row| around(row, id.2).end);
        let sizes = numbers(&|_, row| row.charge.quota.size());
        let subjects = rows.iter().map(|(_, row)| &row.charge.subject);
        let texts =
            Vec::from_iter(subjects.map(|it| (describe(it.iter().map(|it| &it.tag)), to_json(it))));
        let (tags, subjects): (Vec<_>, Vec<_>) =
            texts.iter().map(|(tags, json)| (&**tags, json.as_bytes())).unzip();
        let (namespaces, keys): (Vec<_>, Vec<_>) =
            rows.iter().map(|(id, _)| (&*id.0, &id.1[..])).unzip();
        let limits = Vec::from_iter(rows.iter().map(|(_, row)| &*row.charge.limit));
        let sql = "with fresh as (insert into weir.usage_saves values ($12) on conflict do nothing returning id),
                   saved as (
                       insert into weir.usage as old
                       select * from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) where exists (table fresh)
                       on conflict (namespace, limit_name, ends, key) do update
                       set highest = greatest(old.highest, excluded.highest),
                           summed = old.summed + excluded.summed, max = excluded.max
                       returning *
                   )
                   select namespace, key, ends, summed from saved where summed > highest";
        let parameters: [&dyn Parameter; _] = [
            &namespaces,
            &limits,
            &ends,
            &keys,
            &starts,
            &next_ends,
            &tags,
            &subjects,
            &counts,
            &spent,
            &sizes,
            save_id,
        ];
        let behind = |found: &tokio_postgres::Row| {
            let [ends, used] = [2, 3].map(|column| found.get::<_, i64>(column) as u64);
            let id: RowId = (
                found.get::<_, &str>(0).parse().ok()?,
                found.get::<_, &[u8]>(1).try_into().ok()?,
                ends,
            );
            let (_, row) = rows.get(rows.binary_search_by(|(other, _)| other.cmp(&id)).ok()?)?;
            Some(Behind { namespace: id.0, charge: row.charge.clone(), ends, used })
        };
        Ok(self.store.query(sql, &parameters).await?.iter().filter_map(behind).collect())
    }

    /// Drops the rows that have not been exported for a week.
    pub async fn prune(&self) -> Result<()> {
        let before = now().saturating_sub(7 * 24 * 3600 * weir_core::SECOND) as i64;
        let sql = "with saves as (delete from weir.usage_saves where at < now() - interval '1 day')
                   delete from weir.usage where ctid = any(array(
                       select ctid from weir.usage where next_ends < $1 limit 20000 for update skip locked
                   ))";
        self.store.query(sql, &[&before]).await.map(drop)
    }
}
