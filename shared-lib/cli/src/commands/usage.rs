//! `weir limit usage`.

use std::{
    collections::BTreeMap,
    io::{BufWriter, Write, stdout},
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use weir_core::{limits::Algorithm, time::micros};
use weir_native::{
    limits::{KnownLimit, Operator, PeriodUsage, UsageReport},
    spreadsheet,
};

use crate::{
    output::{Output, format_epoch},
    stores::DurableScope,
};

#[derive(clap::Args)]
pub struct Args {
    /// The limit's name. Default: every `quota`.
    limit: Option<String>,
    #[command(flatten)]
    scope: DurableScope,
}

pub async fn run(Args { limit, scope }: Args, output: Output) -> Result<()> {
    let store = scope
        .store()?
        .context("usage is saved in Postgres: give --postgres, as the service has it")?;
    let (namespace, limit) = (&scope.scope.namespace, limit.as_deref());
    let operator = Operator::new(scope.scope.redis.open()?, namespace.clone());
    let at = micros(SystemTime::now().duration_since(UNIX_EPOCH)?);
    let report = UsageReport { store: &store, namespace, limit, at };
    if let Some(name) = limit {
        let is_quota = |known: &KnownLimit| {
            known.name == name && matches!(known.quota.algorithm(), Algorithm::Calendar(..))
        };
        let is_known =
            !report.page(None).await?.is_empty() || operator.limits().await?.iter().any(is_quota);
        ensure!(is_known, "no quota named {name:?} has been used in this period or the last");
    }
    let mut out = BufWriter::new(stdout());
    let each_row = async |write: &mut dyn FnMut(&PeriodUsage) -> Result<()>| {
        let mut page = report.page(None).await?;
        while !page.is_empty() {
            page.iter().try_for_each(&mut *write)?;
            page = report.page(page.last()).await?;
        }
        anyhow::Ok(())
    };
    if output.json {
        let mut separator = "";
        write!(out, "[")?;
        each_row(&mut |row| {
            Ok(write!(out, "{}\n  {}", std::mem::replace(&mut separator, ","), as_json(row))?)
        })
        .await?;
        writeln!(out, "\n]")?;
    } else {
        let (tags, mut csv) = (report.tags().await?, csv::Writer::from_writer(&mut out));
        let columns = ["limit", "period", "start", "end", "used", "max", "issuer"];
        csv.write_record(columns.into_iter().chain(tags.iter().map(String::as_str)))?;
        each_row(&mut |row| Ok(csv.write_record(as_cells(row, &tags))?)).await?;
        csv.flush()?;
    }
    Ok(out.flush()?)
}

fn period(row: &PeriodUsage) -> &'static str {
    if row.is_current { "current" } else { "last" }
}

fn issuer(row: &PeriodUsage) -> Option<&str> {
    row.subject.iter().find_map(|label| label.issuer.as_deref())
}

fn as_json(row: &PeriodUsage) -> serde_json::Value {
    let tags = BTreeMap::from_iter(row.subject.iter().map(|label| (&label.tag, &label.value)));
    json!({
        "limit": row.limit, "period": period(row), "start": format_epoch(row.starts), "end": format_epoch(row.ends),
        "used": row.used, "max": row.max, "issuer": issuer(row), "tags": tags,
    })
}

fn as_cells(row: &PeriodUsage, tags: &[String]) -> impl Iterator<Item = String> {
    let text = |value: Option<&str>| spreadsheet::text(value.unwrap_or_default()).into_owned();
    let value =
        move |tag: &String| text(row.subject.iter().find(|it| it.tag == *tag).map(|it| &*it.value));
    let (start, end) = (format_epoch(row.starts), format_epoch(row.ends));
    let own = [
        text(Some(&row.limit)),
        period(row).into(),
        start,
        end,
        row.used.to_string(),
        row.max.to_string(),
    ];
    own.into_iter().chain([text(issuer(row))]).chain(tags.iter().map(value))
}
