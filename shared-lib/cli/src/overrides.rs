//! Overrides and the busiest keys, as the commands and the service's API take and show them.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_core::{
    config::Span,
    limits::{Algorithm, Wait},
    tags::describe,
};
use weir_native::{
    Error, ErrorKind, Result,
    limits::{Allowance, Operator, Override, Target},
};

use crate::output::{format_duration, format_epoch};

const USUAL_TTL: Duration = Duration::from_secs(3600);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Terms {
    pub max: Option<u64>,
    pub rate: Option<u32>,
    pub capacity: Option<u32>,
    pub period: Option<Span>,
    #[serde(rename = "for")]
    pub ttl: Option<Span>,
    pub permanent: bool,
}

/// What a limit allows the keys that were asked about.
#[derive(Serialize, JsonSchema)]
pub struct Standing {
    quota: String,
    r#override: Option<String>,
    override_expires: Option<String>,
    /// This and the next two are given for one whole key.
    remaining: Option<u64>,
    full_in: Option<String>,
    refused_for: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ListedOverride {
    override_of: String,
    r#for: BTreeMap<String, String>,
    issuer: Option<String>,
    quota: String,
    expires: String,
}

#[derive(Serialize, JsonSchema)]
pub struct BusyKey {
    limit: String,
    key: String,
    per_second: f64,
    refused_per_second: f64,
    remaining: u64,
    size: u64,
}

impl Terms {
    pub async fn set(self, operator: &Operator, target: &Target) -> Result<()> {
        let invalid = |message: &str| Err(Error::new(ErrorKind::Invalid, message));
        let period = self.period.map(Span::micros);
        let allowance = match (self.max, self.rate, self.capacity) {
            (Some(size), None, None) => Allowance { size, period, ..Allowance::default() },
            (None, Some(0), _) => Allowance::default(),
            (None, Some(rate), capacity) => {
                let size = capacity.unwrap_or(rate).into();
                Allowance { algorithm: Some(Algorithm::Cell), size, rate: Some(rate), period }
            }
            _ => return invalid("expected either `max`, or `rate` and perhaps `capacity`"),
        };
        let has_period = |own: Algorithm| matches!(own, Algorithm::Cell | Algorithm::Window);
        if !target.configured.is_none_or(|own| has_period(own.algorithm()))
            && (self.rate.is_some() || period.is_some())
        {
            return invalid("expected only `max` for a `quota` or `concurrent` limit");
        } else if self.permanent && self.ttl.is_some() {
            return invalid("expected only one of `for` and `permanent`");
        }
        let ttl = (!self.permanent).then(|| self.ttl.map_or(USUAL_TTL, Span::duration));
        operator.set(target, allowance, ttl).await
    }
}

fn expiry(listed: &Override) -> String {
    if listed.expires == Override::NEVER {
        "never".to_owned()
    } else {
        format_epoch(listed.expires)
    }
}

pub async fn standing(operator: &Operator, target: &Target) -> Result<Standing> {
    let standing = operator.inspect(target).await?;
    let unseen =
        || "unknown: no request has been charged to a limit of this name lately".to_owned();
    Ok(Standing {
        quota: target.configured.map_or_else(unseen, |quota| quota.to_string()),
        r#override: standing.overridden.as_ref().map(|found| found.quota.to_string()),
        override_expires: standing.overridden.as_ref().map(expiry),
        remaining: standing.verdict.map(|verdict| verdict.remaining),
        full_in: standing.verdict.map(|verdict| format_duration(verdict.reset)),
        refused_for: standing
            .verdict
            .filter(|it| matches!(it.wait, Wait::For(_)))
            .map(|it| format_duration(it.wait.micros())),
    })
}

pub async fn list(operator: &Operator) -> Result<Vec<ListedOverride>> {
    let shown = |found: Override| {
        let (quota, expires) = (found.quota.to_string(), expiry(&found));
        ListedOverride {
            override_of: found.limit.to_string(),
            r#for: found.subject,
            issuer: found.issuer,
            quota,
            expires,
        }
    };
    Ok(operator.overrides().await?.into_iter().map(shown).collect())
}

/// The `count` busiest keys, or most refused.
pub async fn top(operator: &Operator, count: usize, by_refusals: bool) -> Result<Vec<BusyKey>> {
    let mut keys = operator.busiest().await?;
    if by_refusals {
        keys.sort_by(|a, b| b.refused_per_second.total_cmp(&a.refused_per_second));
    }
    let rounded = |rate: f64| (rate * 10.0).round() / 10.0;
    let rows = keys.iter().take(count).map(|key| BusyKey {
        limit: key.limit.to_string(),
        key: describe(&key.subject),
        per_second: rounded(key.requests_per_second),
        refused_per_second: rounded(key.refused_per_second),
        remaining: key.remaining,
        size: key.size,
    });
    Ok(rows.collect())
}
