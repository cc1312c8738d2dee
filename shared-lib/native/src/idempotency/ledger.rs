//! Claims in Postgres, many to a commit.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use tokio::sync::OnceCell;
use tokio_postgres::Row;
use weir_core::{
    Micros,
    config::Span,
    digest::Digest,
    idempotency::{Claim, Outcome, Owner, Record, Settle, State, Store},
};

use super::entry::{Decided, Entry, decide};
use crate::{
    Name, Postgres, Result,
    batcher::Batcher,
    budgets::{INLINE_BYTES, LARGE_BYTES},
    stores::{migrate, postgres::Parameter},
};

const PRUNE_BATCH_SIZE: i64 = 2000;

/// The columns that [`entry`] reads.
const ENTRY: &str = "key, namespace, owner, fingerprint, credential, state, \
    (extract(epoch from deadline - now()) * 1e6)::bigint, answer, (extract(epoch from expires - now()) * 1e6)::bigint, claimed, recovery, note, \
    octet_length(answer)";

pub struct Ledger {
    tables: Tables,
    claims: Batcher<(Name, Claim), Decided>,
    settlements: Batcher<(Name, Settle), bool>,
    /// Apart, so that small ones never wait behind them.
    large_settlements: Batcher<(Name, Settle), bool>,
    answers: Batcher<WantedAnswer, Option<Vec<u8>>>,
}

struct WantedAnswer {
    namespace: Name,
    key: Digest,
    owner: Owner,
    size: usize,
}

/// Postgres, with the ledger's tables made on first use.
#[derive(Clone)]
struct Tables {
    postgres: Postgres,
    migrated: Arc<OnceCell<()>>,
}

impl Ledger {
    pub fn new(postgres: Postgres) -> Self {
        let tables = Tables { postgres, migrated: Arc::default() };
        let (for_claims, for_answers) = (tables.clone(), tables.clone());
        let settlements = |tables: Tables| {
            Batcher::new(|(_, one)| answer_bytes(one), move |all| tables.clone().settle(all))
        };
        Self {
            claims: Batcher::new(|_| 0, move |claims| for_claims.clone().claim(claims)),
            settlements: settlements(tables.clone()),
            large_settlements: settlements(tables.clone()),
            answers: Batcher::new(|one| one.size, move |all| for_answers.clone().answers(all)),
            tables,
        }
    }

    pub async fn migrate(&self) -> Result<()> {
        self.tables.query("select", &[]).await.map(drop)
    }

    pub async fn claim(&self, namespace: &Name, claims: Vec<Claim>) -> Result<Vec<Decided>> {
        self.claims.run(claims.into_iter().map(|claim| (namespace.clone(), claim)).collect()).await
    }

    /// An answer that was too large to come with its claim's decision.
    pub async fn answer(
        &self,
        namespace: &Name,
        (key, owner): (Digest, Owner),
        size: usize,
    ) -> Result<Option<Vec<u8>>> {
        let wanted = WantedAnswer { namespace: namespace.clone(), key, owner, size };
        Ok(self.answers.run(vec![wanted]).await?.pop().flatten())
    }

    /// For each settlement, whether it completed its claim.
    pub async fn settle(&self, namespace: &Name, all: Vec<Settle>) -> Result<Vec<bool>> {
        let is_large = all.iter().any(|one| answer_bytes(one) > LARGE_BYTES);
        let batcher = if is_large { &self.large_settlements } else { &self.settlements };
        batcher.run(all.into_iter().map(|one| (namespace.clone(), one)).collect()).await
    }

    pub async fn find(&self, namespace: &Name, key: Digest) -> Result<Option<Entry>> {
        let sql = format!(
            "select {ENTRY} from weir.claims where key = $1 and namespace = $2 and expires > now()"
        );
        Ok(self.tables.query(&sql, &[&&key.0[..], &&**namespace]).await?.first().and_then(entry))
    }

    /// The newest first, without their answers. `state` is `running`, `unknown` or `done`.
    pub async fn list(
        &self,
        namespace: &Name,
        state: Option<&str>,
        max_rows: i64,
    ) -> Result<Vec<Entry>> {
        let rows = self
            .tables
            .query(
                &format!(
                    include_str!("list.sql"),
                    ENTRY = ENTRY.replacen("answer,", "null::bytea,", 1)
                ),
                &[&&**namespace, &state, &max_rows],
            )
            .await?;
        Ok(rows.iter().filter_map(entry).collect())
    }

    /// Says whether it did: not if the key has changed hands, ended or been extended since it was found.
    pub async fn forget(&self, namespace: &Name, found: &Entry) -> Result<bool> {
        let sql = "delete from weir.claims where (key, namespace, owner, state) = ($1, $2, $3, $4) \
            and (state = 'done' or deadline <= now()) returning true";
        let (key, owner) = (&found.key.0[..], &found.owner[..]);
        let state = if found.is_done() { "done" } else { "running" };
        Ok(!self.tables.query(sql, &[&key, &&**namespace, &owner, &state]).await?.is_empty())
    }

    /// Says whether the claim is a recovery, or `None` if its owner no longer holds it.
    pub async fn extend(&self, namespace: &Name, claim: &Claim) -> Result<Option<bool>> {
        let (key, owner) = (&claim.key.0[..], &claim.owner[..]);
        let (deadline, ttl) = (span(claim.deadline), span(claim.ttl));
        let parameters: [&dyn Parameter; _] = [&key, &&**namespace, &owner, &deadline, &ttl];
        let rows = self.tables.query(include_str!("extend.sql"), &parameters).await?;
        Ok(rows.first().map(|row| row.get(0)))
    }

    /// Deletes what has expired, in short transactions that wait for no claim.
    pub async fn prune(&self) -> Result<()> {
        for table in ["weir.claims", "weir.transaction_claims"] {
            let sql = format!(include_str!("prune.sql"), table = table);
            while self.tables.query(&sql, &[&PRUNE_BATCH_SIZE]).await?.len()
                == PRUNE_BATCH_SIZE as usize
            {}
        }
        Ok(())
    }
}

impl Tables {
    async fn query(&self, sql: &str, parameters: &[&dyn Parameter]) -> Result<Vec<Row>> {
        self.migrated.get_or_try_init(|| migrate::apply(&self.postgres, migrate::LEDGER)).await?;
        self.postgres.query(sql, parameters).await
    }

    /// Calls a function whose first eight parameters are the columns of these claims.
    async fn call(
        &self,
        sql: &str,
        claims: &[(&Name, &Claim)],
        extra: &[&dyn Parameter],
    ) -> Result<Vec<Row>> {
        let each = || claims.iter().map(|(_, claim)| *claim);
        let columns: [&dyn Parameter; 8] = [
            &each().map(|claim| &claim.key.0[..]).collect::<Vec<_>>(),
            &claims.iter().map(|(namespace, _)| &***namespace).collect::<Vec<_>>(),
            &each().map(|claim| &claim.owner[..]).collect::<Vec<_>>(),
            &each().map(|claim| &claim.fingerprint.0[..]).collect::<Vec<_>>(),
            &each().map(|claim| claim.credential.as_ref().map(|c| &c.0[..])).collect::<Vec<_>>(),
            &each().map(|claim| span(claim.deadline)).collect::<Vec<_>>(),
            &each().map(|claim| span(claim.ttl)).collect::<Vec<_>>(),
            &each()
                .map(|claim| claim.note.split('\0').next().unwrap_or_default())
                .collect::<Vec<_>>(),
        ];
        self.query(sql, &[&columns[..], extra].concat()).await
    }

    async fn claim(self, claims: Vec<(Name, Claim)>) -> Result<Vec<Decided>> {
        // Of several claims on one key the first is tried, and the others are judged by the result.
        let mut seen = HashSet::new();
        let tried = claims.iter().map(|(namespace, claim)| (namespace, claim));
        let tried: Vec<_> = tried.filter(|(ns, claim)| seen.insert((*ns, claim.key))).collect();
        let recovering = tried.iter().filter(|(_, claim)| claim.recover);
        let recovering: Vec<&[u8]> = recovering.map(|(_, claim)| &claim.owner[..]).collect();

        let if_small = format!("case when octet_length(answer) <= {INLINE_BYTES} then answer end,");
        let columns = ENTRY.replacen("answer,", &if_small, 1);
        // Only a warning tells that the commit did not reach the standby, so none may be hidden.
        let sql = format!(
            "select {columns} from weir.claim($1, $2, $3, $4, $5, $6, $7, $8, $9) \
             where set_config('client_min_messages', 'warning', true) is not null"
        );
        let rows = self.call(&sql, &tried, &[&recovering]).await?;
        let all_won = matches!(&rows[..], [row] if row.get::<_, Option<&str>>(1).is_none());
        let found: HashMap<_, _> = if all_won {
            tried.iter().map(|(ns, claim)| ((&***ns, claim.key), Entry::won_by(claim))).collect()
        } else {
            let keyed = |row| entry(row).map(|found| ((row.get::<_, &str>(1), found.key), found));
            rows.iter().filter_map(keyed).collect()
        };
        let decision = |(ns, claim): &(Name, Claim)| decide(found.get(&(&**ns, claim.key)), claim);
        Ok(claims.iter().map(decision).collect())
    }

    async fn answers(self, wanted: Vec<WantedAnswer>) -> Result<Vec<Option<Vec<u8>>>> {
        let keys: Vec<_> = wanted.iter().map(|one| &one.key.0[..]).collect();
        let namespaces: Vec<_> = wanted.iter().map(|one| &*one.namespace).collect();
        let owners: Vec<_> = wanted.iter().map(|one| &one.owner[..]).collect();
        let rows = self.query(include_str!("answers.sql"), &[&keys, &namespaces, &owners]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    async fn settle(self, all: Vec<(Name, Settle)>) -> Result<Vec<bool>> {
        let mut done: HashSet<Owner> = HashSet::new();
        let mut waiting: Vec<_> = all.iter().collect();
        // One statement cannot change a row twice, so settlements of one key take turns.
        while !waiting.is_empty() {
            let mut seen = HashSet::new();
            let round: Vec<&(Name, Settle)> = waiting
                .extract_if(.., |(ns, one)| seen.insert((ns.clone(), one.claim.key)))
                .collect();
            let claims: Vec<_> = round.iter().map(|(ns, one)| (ns, &one.claim)).collect();
            let states: Vec<_> = round.iter().map(|(_, one)| state_after(&one.outcome)).collect();
            let answers: Vec<_> = round.iter().map(|(_, one)| answer_of(one)).collect();
            let sql = "select weir.settle($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
            let rows = self.call(sql, &claims, &[&states, &answers]).await?;
            done.extend(rows.iter().flat_map(|row| Owner::try_from(row.get::<_, &[u8]>(0))));
        }
        let made_done = |one: &Settle| {
            matches!(one.outcome, Outcome::Complete(_)) && done.contains(&one.claim.owner)
        };
        Ok(all.iter().map(|(_, one)| made_done(one)).collect())
    }
}

/// A batch holds many namespaces' claims, so no value of one may fail the statement.
fn span(micros: Micros) -> i64 {
    micros.min(Span::MAX) as i64
}

fn state_after(outcome: &Outcome) -> &'static str {
    match outcome {
        Outcome::Complete(_) => "done",
        Outcome::Release => "released",
        // An unknown outcome is stored as a running claim whose deadline has passed.
        Outcome::Unknown => "running",
    }
}

pub fn answer_bytes(settle: &Settle) -> usize {
    answer_of(settle).map_or(0, <[u8]>::len)
}

fn answer_of(settle: &Settle) -> Option<&[u8]> {
    match &settle.outcome {
        Outcome::Complete(answer) => answer.as_deref(),
        Outcome::Release | Outcome::Unknown => None,
    }
}

/// `None` for a claim that was released.
fn entry(row: &Row) -> Option<Entry> {
    let digest = |column: usize| row.get::<_, Option<&[u8]>>(column)?.try_into().ok().map(Digest);
    let answer: Option<Vec<u8>> = row.get(7);
    let size = row.get::<_, Option<i32>>(12).map(|size| size as usize);
    let unfetched = size.filter(|_| answer.is_none());
    let deadline_in = row.get::<_, i64>(6).max(0) as u64;
    let state = match (row.get(5), deadline_in > 0) {
        ("running", true) => State::Running,
        ("running", false) => State::Unknown,
        ("done", _) => State::Done(size.map(|_| answer.unwrap_or_default())),
        _ => return None,
    };
    let expires_in = row.get::<_, i64>(8).max(0) as u64;
    Some(Entry {
        key: digest(0)?,
        store: Store::Postgres,
        owner: row.get::<_, &[u8]>(2).try_into().ok()?,
        record: Record { fingerprint: digest(3)?, credential: digest(4), state, expires_in },
        claimed: row.get(9),
        deadline_in,
        recovery: row.get(10),
        stored_note: row.get(11),
        unfetched,
    })
}
