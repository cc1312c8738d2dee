//! Builds a bloom from its table, while the table is being written.
//!
//! The ids and the cursor come from one snapshot, so the feed takes over with no gap.

use std::{fmt::NumBuffer, pin::pin};

use futures_util::TryStreamExt;
use tokio::{
    sync::{Semaphore, mpsc},
    task::spawn_blocking,
};
use tokio_postgres::Client;
use weir_core::lookups::{
    IdKind,
    bloom::{Bloom, Layout, Loader, Spot},
};

use super::{
    Definition,
    copy::{BloomCopy, CopyState, trusted_signature},
};
use crate::{Error, Result, stores::postgres::typed};

/// Told how many ids have been read, and about how many there are.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

const LOADER_BATCH_SIZE: usize = 32_768;
const BINARY_COPY_HEADER_BYTES: usize = 19;
/// A count of fields, and the one field's length.
const BINARY_COPY_ROW_PREFIX_BYTES: usize = 6;

/// A restart of Postgres makes every bloom stale at once. Their scans must leave it some CPU, and
/// the feed some connections.
static SCANS: Semaphore = Semaphore::const_new(3);

pub async fn preload(definition: &Definition, progress: Progress<'_>) -> Result<BloomCopy> {
    let _turn = SCANS.acquire().await;
    definition.upgrade_schema().await?;
    let table = definition.ids.table.as_str();
    let session = definition.source.session().await?;
    // The lock comes before the snapshot, because a table that is rewritten in between would look
    // empty. Row security would hide rows too, so it is made an error.
    let begin = format!(
        "begin isolation level repeatable read read only; set local row_security = off; \
         set local statement_timeout = 0; set local lock_timeout = '5s'; \
         lock table {table} in access share mode"
    );
    session.batch_execute(&begin).await?;
    let column = definition.ids.column.as_str();
    let facts = typed(&[&definition.id, &table, &column]);
    let facts = session.query_typed_one(include_str!("preload.sql"), &facts).await?;
    let signature = trusted_signature(&facts)?;

    let quoted: &str = facts.get("quoted");
    // Printing a number here is several times cheaper than having Postgres do it.
    let as_numbers = definition.kind == IdKind::Integer && !definition.is_set;
    let cast = if as_numbers { "bigint" } else { "text" };
    let copy = format!(
        "copy (select {quoted}::{cast} from {table} where {quoted} is not null) to stdout (format binary)"
    );
    let mut expected = match facts.get::<_, Option<i64>>("estimate") {
        Some(estimate) => estimate,
        None => {
            session.query_typed_one(&format!("select count(*) from {table}"), &[]).await?.get(0)
        }
    } as u64;
    let rate = definition.false_positive_rate;
    let (bloom, ids) = loop {
        let layout = Layout::sized_for(expected, rate, rand::random())
            .ok_or_else(|| Error::invalid(format!("{expected} ids are too many for one bloom")))?;
        let (bloom, ids) =
            load(&session, &copy, as_numbers, layout, &|read| progress(read, expected)).await?;
        // The planner's estimate can be far off. If so, the count is now known.
        if ids.abs_diff(expected) <= expected / 8 + 1000 && ids <= layout.capacity(rate) {
            break (bloom, ids);
        }
        expected = ids;
    };
    session.batch_execute("commit").await?;
    session.finish();
    let state = CopyState { layout: bloom.layout(), ids, cursor: facts.get("cursor"), signature };
    Ok(BloomCopy { bloom, state })
}

async fn load(
    client: &Client,
    copy: &str,
    as_numbers: bool,
    layout: Layout,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<(Bloom, u64)> {
    // Setting bits costs as much as reading rows, so it has a thread of its own.
    let (to_loader, mut located) = mpsc::channel::<Vec<Spot>>(4);
    let loading = spawn_blocking(move || {
        let mut loader = Loader::new(layout);
        while let Some(spots) = located.blocking_recv() {
            spots.into_iter().for_each(|spot| loader.add(spot));
        }
        loader.finish()
    });
    let stopped = || Error::invalid("the loader has stopped");

    let (mut spots, mut ids) = (Vec::new(), 0);
    let mut rows = pin!(client.copy_out(copy).await?);
    let mut prefix = BINARY_COPY_HEADER_BYTES + BINARY_COPY_ROW_PREFIX_BYTES;
    loop {
        // Postgres sends each row as one message. The last message is a trailer, shorter than a row.
        let row = rows.try_next().await?;
        if let Some(id) = row.as_ref().and_then(|row| row.get(prefix..)) {
            spots.push(match id.try_into().map(i64::from_be_bytes) {
                Ok(number) if as_numbers => {
                    layout.locate(number.format_into(&mut NumBuffer::new()).as_bytes())
                }
                _ => layout.locate(id),
            });
        }
        prefix = BINARY_COPY_ROW_PREFIX_BYTES;
        if spots.len() == LOADER_BATCH_SIZE || row.is_none() {
            ids += spots.len() as u64;
            progress(ids);
            let full = std::mem::replace(&mut spots, Vec::with_capacity(LOADER_BATCH_SIZE));
            to_loader.send(full).await.map_err(|_| stopped())?;
        }
        if row.is_none() {
            drop(to_loader);
            return Ok((loading.await.map_err(|_| stopped())?, ids));
        }
    }
}
