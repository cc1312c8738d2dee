//! Idempotency keys, as the commands and the service's API find and show them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_core::{
    http::{Answer, Headers},
    idempotency::{self, Store, written_key},
};
use weir_native::{
    Error, ErrorKind, Name, Result,
    consumer::message_key,
    idempotency::{Entry, Idempotency, Resolution},
};

use crate::output::format_time;

/// With an issuer, each subset of the tags is tried as those from a JWT.
const MAX_CALLER_TAGS: usize = 8;

pub struct Keys {
    pub stores: Idempotency,
    pub namespace: Name,
}

/// A key as somebody knows it.
pub struct Known {
    /// With `caller`, an `Idempotency-Key`. With `consumer`, a message's id. Otherwise Weir's own key.
    pub text: String,
    pub caller: BTreeMap<String, String>,
    pub issuer: Option<String>,
    pub consumer: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    Running,
    Unknown,
    Done,
}

#[derive(Serialize, JsonSchema)]
pub struct KeySummary {
    key: String,
    state: KeyState,
    claimed: String,
    /// Its method, path and caller, or its message's id and consumer.
    request: String,
}

#[derive(Serialize, JsonSchema)]
pub struct KeyDetails {
    #[serde(flatten)]
    summary: KeySummary,
    /// The HTTP status of the stored answer.
    status: Option<u16>,
    grpc_status: Option<u16>,
    expires: String,
    store: Store,
    fingerprint: String,
    /// Whether an earlier attempt may have run.
    recovery: bool,
    replayable: bool,
}

impl KeySummary {
    fn is_message(&self) -> bool {
        self.request.starts_with("message ")
    }
}

impl Keys {
    pub async fn list(&self, state: Option<KeyState>, count: u32) -> Result<Vec<KeySummary>> {
        let state = state.map(|state| match state {
            KeyState::Running => "running",
            KeyState::Unknown => "unknown",
            KeyState::Done => "done",
        });
        let entries = self.stores.list(&self.namespace, state, count).await?;
        Ok(entries.iter().map(|entry| self.summary(entry)).collect())
    }

    pub async fn show(&self, known: &Known) -> Result<KeyDetails> {
        let entry = self.find(known).await?;
        let summary = self.summary(&entry);
        // A message's result is any bytes.
        let answer = self.stores.answer(&self.namespace, &entry).filter(|_| !summary.is_message());
        let answer = answer.and_then(|bytes| Answer::decode(&bytes).ok());
        Ok(KeyDetails {
            summary,
            status: answer.as_ref().map(|answer| answer.status),
            grpc_status: answer.as_ref().and_then(Answer::grpc_status),
            expires: format_time(
                SystemTime::now() + Duration::from_micros(entry.record.expires_in),
            ),
            store: entry.store,
            fingerprint: entry.record.fingerprint.to_string(),
            recovery: entry.recovery,
            replayable: matches!(entry.record.state, idempotency::State::Done(Some(_))),
        })
    }

    /// With `ran`, `answer` has the status and the JSON body that retries get.
    pub async fn resolve(
        &self,
        known: &Known,
        ran: bool,
        answer: Option<(u16, Option<String>)>,
    ) -> Result<()> {
        let entry = self.find(known).await?;
        if answer.is_some() && self.summary(&entry).is_message() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a message has no status or body to replay",
            ));
        }
        let answer = answer.map(|(status, body)| {
            let headers =
                Headers::from_iter(body.iter().map(|_| ("content-type", "application/json")));
            Answer::new(status, headers, body.unwrap_or_default().into()).encode()
        });
        let resolution = if ran { Resolution::Ran(answer) } else { Resolution::DidNotRun };
        self.stores.resolve(&self.namespace, entry.key, resolution).await
    }

    pub async fn forget(&self, known: &Known) -> Result<()> {
        self.stores.forget(&self.namespace, self.find(known).await?.key).await
    }

    async fn find(&self, Known { text, caller, issuer, consumer }: &Known) -> Result<Entry> {
        let invalid = |message: &str| Error::new(ErrorKind::Invalid, message);
        let (keys, advice) = match (consumer, caller.len()) {
            (Some(consumer), 0) => (vec![message_key(&self.namespace, consumer, text)], ""),
            (Some(_), _) => {
                return Err(invalid("expected a consumer or a caller's tags, not both"));
            }
            (None, 0) => {
                let expected = "expected Weir's own key of 64 hexadecimal digits, an Idempotency-Key \
                                with its caller's tags, or a message's id with its consumer";
                (vec![text.parse().map_err(|_| invalid(expected))?], "")
            }
            (None, count @ ..=MAX_CALLER_TAGS) => {
                // `weir key list` shows values escaped, and a client may send a cookie so.
                let unescaped = |(name, value): (&String, &String)| {
                    (name.clone(), percent_decode_str(value).decode_utf8_lossy().into_owned())
                };
                let spellings =
                    BTreeSet::from([caller.clone(), caller.iter().map(unescaped).collect()]);
                let key = |caller: &BTreeMap<String, String>, from_jwt: usize| {
                    let tags = caller.iter().enumerate().map(|(place, (name, value))| {
                        let issuer = issuer.as_deref().filter(|_| from_jwt >> place & 1 == 1);
                        [&**name, issuer.unwrap_or_default(), value]
                    });
                    written_key(&self.namespace, tags, text.trim().trim_matches('"'))
                };
                let subsets = (0..if issuer.is_some() { 1 << count } else { 1 }).rev();
                let keys = subsets
                    .flat_map(|from_jwt| spellings.iter().map(move |caller| key(caller, from_jwt)));
                (
                    keys.collect(),
                    "; give each of the rule's `caller` tags, and for one from a JWT its issuer",
                )
            }
            (None, _) => return Err(invalid("expected at most 8 tags")),
        };
        for key in keys {
            if let Some(entry) = self.stores.find(&self.namespace, key).await? {
                return Ok(entry);
            }
        }
        let advice = if self.stores.has_ledger() {
            advice
        } else {
            "; Postgres was not given, so only Redis was searched"
        };
        Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no such key, or it has expired{advice}"),
        ))
    }

    fn summary(&self, entry: &Entry) -> KeySummary {
        let sealed = || "(sealed; give its --answer-key to read it)".to_owned();
        KeySummary {
            key: entry.key.to_string(),
            state: match entry.record.state {
                idempotency::State::Running => KeyState::Running,
                idempotency::State::Unknown => KeyState::Unknown,
                idempotency::State::Done(_) => KeyState::Done,
            },
            claimed: format_time(entry.claimed),
            request: self.stores.note(&self.namespace, entry).unwrap_or_else(sealed),
        }
    }
}
