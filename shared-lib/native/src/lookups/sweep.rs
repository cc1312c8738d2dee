//! Finds, in one statement, all of a source's blooms that have nothing new in their feeds.
//!
//! Their followers move their cursors on without a read of their own.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};

use crate::{Background, Postgres, Result, stores::migrate};

/// How often a feed is looked at when no check waits for it, for the sake of the cache.
pub const SWEEP_EVERY: Duration = Duration::from_millis(200);

/// The latest sweep, or `None` if it failed.
pub type Sweeps = watch::Receiver<Option<Arc<Sweep>>>;

/// A Postgres snapshot, taken between two moments.
#[derive(Clone)]
pub struct Snapshot {
    pub cursor: String,
    pub after: Instant,
    pub before: Instant,
}

pub struct Sweep {
    pub from: Snapshot,
    pub to: Snapshot,
    /// The signature of each bloom that had no change between the two.
    pub quiet: HashMap<i32, String>,
}

/// Sweeps for as long as any follower has subscribed to `sweeps`.
pub fn start(source: Postgres, sweeps: watch::Sender<Option<Arc<Sweep>>>) -> Background {
    Background::spawn(async move {
        let mut last = None;
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            if sweeps.is_closed() {
                continue;
            }
            // After a failure each follower reads for itself, and reports its own error.
            let sweep = sweep(&source, last.take()).await.ok().flatten();
            last = sweep.as_ref().map(|sweep| sweep.to.clone());
            sweeps.send_replace(sweep.map(Arc::new));
        }
    })
}

/// `None` while the schema awaits its upgrade.
async fn sweep(source: &Postgres, from: Option<Snapshot>) -> Result<Option<Sweep>> {
    if from.is_none() && migrate::applied(source, migrate::FEED).await? < migrate::FEED.len() {
        return Ok(None);
    }
    let sql = "select pg_current_snapshot()::text, array_agg(bloom_id), array_agg(signature) \
        from weir.quiet_blooms(coalesce($1::pg_snapshot, pg_current_snapshot()))";
    let after = Instant::now();
    let rows = source.query(sql, &[&from.as_ref().map(|from| from.cursor.as_str())]).await?;
    Ok(rows.first().map(|row| {
        let to = Snapshot { cursor: row.get(0), after, before: Instant::now() };
        let blooms = row.get::<_, Option<Vec<i32>>>(1).unwrap_or_default();
        let signatures = row.get::<_, Option<Vec<String>>>(2).unwrap_or_default();
        let quiet = blooms.into_iter().zip(signatures).collect();
        Sweep { from: from.unwrap_or_else(|| to.clone()), to, quiet }
    }))
}
