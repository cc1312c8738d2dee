//! A collection's copy in Redis. This speaks to `copy.lua`.

use std::sync::LazyLock;

use redis::{FromRedisValue, ToRedisArgs};

use super::{PAGE, Record, collection_script};
use crate::{Error, Redis, Result, stores::redis::Script};

collection_script!(COPY, "copy.lua");

/// An entry may name hundreds of records.
pub const ENTRIES_PER_PAGE: usize = 8;

#[derive(Clone)]
pub struct RedisCopy {
    pub redis: Redis,
    /// As `prelude.lua` lists them.
    pub keys: Vec<String>,
    pub change: &'static LazyLock<Script>,
}

pub struct Status {
    pub fence: Fence,
    pub is_verified: bool,
    pub has_unsaved: bool,
}

/// The mark and the server as they were last seen. A step fails if either has changed.
#[derive(Default)]
pub struct Fence(String);

/// One state of a collection. Only the numbers of one origin, or database, can be compared.
#[derive(Clone, Copy, Default)]
pub struct Version {
    pub origin: i64,
    pub number: i64,
}

/// A place in the journal: a stream id as one number.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub i64);

/// How what Redis holds compares with the records that are written to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Held {
    Older,
    Newer,
}

pub struct JournalEntry {
    pub position: Position,
    pub ids: Vec<String>,
    /// Empty for an entry that a replay made.
    pub change: String,
}

impl Fence {
    /// The version that the copy has from this origin, or version 0.
    pub fn version(&self, origin: i64) -> Version {
        let own = self.0.strip_prefix(&format!("{origin}:"));
        let number = own.and_then(|own| own.split(' ').next()?.parse().ok());
        Version { origin, number: number.unwrap_or(0) }
    }

    /// `None` if the server does not tell.
    pub fn server(&self) -> Option<&str> {
        self.0.rsplit('@').next().filter(|server| *server != "unknown")
    }

    pub fn caused(error: &Error) -> bool {
        error.is_redis_code("FENCED")
    }
}

impl Version {
    fn text(self) -> String {
        format!("{}:{}", self.origin, self.number)
    }
}

impl Position {
    const PER_MILLISECOND: i64 = 1 << 16;

    fn parse(id: &str) -> Option<Self> {
        let (millisecond, sequence) = id.split_once('-')?;
        let first = millisecond.parse::<i64>().ok()?.checked_mul(Self::PER_MILLISECOND)?;
        first.checked_add(sequence.parse().ok()?).map(Self)
    }

    fn id(self) -> String {
        format!("{}-{}", self.0 / Self::PER_MILLISECOND, self.0 % Self::PER_MILLISECOND)
    }
}

impl RedisCopy {
    pub async fn apply<T: FromRedisValue>(&self, change: &str) -> Result<T> {
        self.redis.eval(self.change, &self.keys, change).await
    }

    pub async fn replay(&self, fence: &Fence, change: &str) -> Result<()> {
        self.redis.eval(self.change, &self.keys, (change, &fence.0)).await
    }

    pub async fn status(&self) -> Result<Status> {
        let (fence, is_verified, unsaved): (String, bool, u64) =
            self.step("status", &Fence::default(), None::<u8>).await?;
        Ok(Status { fence: Fence(fence), is_verified, has_unsaved: unsaved > 0 })
    }

    pub async fn mark(&self, fence: &Fence, version: Version) -> Result<Fence> {
        self.step("mark", fence, (version.text(), "")).await.map(Fence)
    }

    /// The copy keeps its old version, so a restore that is cut short begins again.
    pub async fn begin_restore(&self, fence: &Fence, old: Version) -> Result<Fence> {
        self.step("mark", fence, (old.text(), rand::random::<u64>())).await.map(Fence)
    }

    /// `None` if there is more to replay.
    pub async fn end_restore(
        &self,
        fence: &Fence,
        version: Version,
        replayed_until: Position,
    ) -> Result<Option<Fence>> {
        let fence: Option<String> =
            self.step("mark", fence, (version.text(), "", replayed_until.id())).await?;
        Ok(fence.map(Fence))
    }

    pub async fn journal(&self, fence: &Fence, after: Position) -> Result<Vec<JournalEntry>> {
        let entries: Vec<(String, String, String)> =
            self.step("journal", fence, (after.id(), ENTRIES_PER_PAGE)).await?;
        let parse = |(id, ids, change): (String, String, String)| {
            let (position, ids) = (Position::parse(&id)?, serde_json::from_str(&ids).ok()?);
            Some(JournalEntry { position, ids, change })
        };
        let entries: Option<_> = entries.into_iter().map(parse).collect();
        entries.ok_or_else(|| Error::redis("an entry of the journal is garbled").lasting())
    }

    pub async fn trim_journal(&self, until: Position) -> Result<()> {
        let trim = (&self.keys[0], "MINID", Position(until.0 + 1).id());
        self.redis.run(redis::cmd("XTRIM").arg(trim)).await
    }

    /// A garbled record is left out.
    pub async fn read(&self, fence: &Fence, ids: &[String]) -> Result<Vec<Record>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let values: Vec<Option<String>> = self.step("read", fence, ids).await?;
        let records = ids.iter().cloned().zip(values);
        Ok(records.filter(|(_, value)| value.as_deref().is_none_or(is_record)).collect())
    }

    pub async fn started_empty(&self, fence: &Fence) -> Result<bool> {
        self.step("started_empty", fence, None::<u8>).await
    }

    pub async fn write(&self, fence: &Fence, records: &[Record], held: Held) -> Result<()> {
        let pairs = records.iter().map(|(id, value)| (id, value.as_deref().unwrap_or_default()));
        let step = if held == Held::Newer { "merge" } else { "write" };
        self.step(step, fence, pairs.collect::<Vec<_>>()).await
    }

    /// One page of records, and the next cursor, which is 0 after the last page.
    pub async fn scan(&self, cursor: u64) -> Result<(u64, Vec<Record>)> {
        let scan = (&self.keys[1], cursor, "COUNT", PAGE);
        let (cursor, mut records): (u64, Vec<Record>) =
            self.redis.run(redis::cmd("HSCAN").arg(scan)).await?;
        records.retain(|(_, value)| value.as_deref().is_some_and(is_record));
        Ok((cursor, records))
    }

    async fn step<T: FromRedisValue>(
        &self,
        name: &str,
        fence: &Fence,
        arguments: impl ToRedisArgs + Send + Sync,
    ) -> Result<T> {
        self.redis.eval(&COPY, &self.keys, (name, &fence.0, arguments)).await
    }
}

/// The mark is no JSON, so this also tells it from the records beside it.
fn is_record(value: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(value).is_ok()
}
