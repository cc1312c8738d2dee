//! One spelling for each id: the one that Postgres prints.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A longer id is never refused.
const MAX_ID_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum IdKind {
    Integer,
    Uuid,
    Text,
}

impl IdKind {
    /// `None` if this is not an id of the kind.
    pub fn parse(self, written: &[u8]) -> Option<String> {
        let text = str::from_utf8(written).ok();
        let text = text.filter(|text| (1..=MAX_ID_BYTES).contains(&text.len()))?;
        match self {
            Self::Integer => integer(text),
            Self::Uuid => uuid::Uuid::try_parse(text).ok().map(|uuid| uuid.to_string()),
            // Postgres cannot hold a NUL, and some drivers cut a string short at one.
            Self::Text => (!text.contains('\0')).then(|| text.to_owned()),
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Integer => "integer",
            Self::Uuid => "uuid",
            Self::Text => "text",
        }
    }
}

fn integer(text: &str) -> Option<String> {
    let digits = text.trim_prefix(['+', '-']);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some(match digits.trim_start_matches('0') {
        "" => "0".to_owned(),
        digits if text.starts_with('-') => ["-", digits].concat(),
        digits => digits.to_owned(),
    })
}

impl fmt::Display for IdKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for IdKind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut kinds = [Self::Integer, Self::Uuid, Self::Text].into_iter();
        kinds.find(|kind| kind.name() == text).ok_or("expected `integer`, `uuid` or `text`")
    }
}
