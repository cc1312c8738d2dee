//! The user's own wording of refusals.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use super::HeaderName;
use crate::refusal::{Reason, template};

/// For each refusal by its name, or for all by `*`, what the client gets.
#[derive(Debug, Default)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Refusals {
    /// Pages from these origins may read refusals. `*` is any origin.
    #[cfg_attr(feature = "schema", schemars(default))]
    pub allow_origins: Vec<String>,
    #[cfg_attr(feature = "schema", schemars(flatten, with = "BTreeMap<String, WordingJson>"))]
    wordings: Vec<(String, Wording)>,
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "WordingJson")]
pub struct Wording {
    pub status: Option<u16>,
    pub headers: Vec<(HeaderName, String)>,
    /// The template, and the type that it has unless a header says otherwise.
    pub body: Option<(String, &'static str)>,
}

/// `{type}`, `{detail}` and `{retry_after}` are filled in, in headers and in the body.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct WordingJson {
    status: Option<u16>,
    #[serde(default)]
    #[cfg_attr(feature = "schema", schemars(with = "BTreeMap<String, String>"))]
    headers: BTreeMap<String, Value>,
    /// The body, as JSON.
    json: Option<Value>,
    /// The body, as text.
    body: Option<String>,
}

impl Refusals {
    /// Those that apply, with the one that has the last word last.
    pub fn wordings(&self, reason: Reason) -> impl Iterator<Item = &Wording> {
        let named = |wanted| self.wordings.iter().filter(move |(name, _)| name == wanted);
        named("*").chain(named(reason.name())).map(|(_, wording)| wording)
    }
}

impl TryFrom<WordingJson> for Wording {
    type Error = String;

    #[inline]
    fn try_from(json: WordingJson) -> Result<Self, String> {
        if json.status.is_some_and(|it| !(200..600).contains(&it) || matches!(it, 204 | 304)) {
            return Err("expected a `status` from 200 to 599 that may have a body".to_owned());
        }
        let body = match (json.json, json.body) {
            (Some(_), Some(_)) => return Err("expected only one of `json` and `body`".to_owned()),
            (Some(json), None) => Some((json.to_string(), "application/json")),
            (None, text) => text.map(|text| (text, "text/plain; charset=utf-8")),
        };
        body.iter().try_for_each(|(text, _)| template::check(text))?;
        let mut headers = Vec::new();
        for (name, value) in json.headers {
            let name: HeaderName = name.parse()?;
            let is_envoys = matches!(&*name, ":authority" | "content-length" | "transfer-encoding");
            let value = value.as_str().filter(|it| !is_envoys && !it.contains(char::is_control));
            let expected = || {
                format!("expected one line of text in a header that can be set, in `{}`", &*name)
            };
            let value = value.ok_or_else(expected)?;
            template::check(value)?;
            headers.push((name, value.to_owned()));
        }
        Ok(Self { status: json.status, headers, body })
    }
}

// By hand, because a flattened map would hide which field is wrong.
impl<'de> Deserialize<'de> for Refusals {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Refusals {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "allow_origins" {
                self.allow_origins = map.next_value()?;
            } else if name == "*" || Reason::is_name(&name) {
                self.wordings.push((name, map.next_value()?));
            } else {
                let expected = "`allow_origins`, `*` or a refusal such as `limit_exceeded`";
                return Err(de::Error::custom(format_args!("expected {expected}, found {name:?}")));
            }
        }
        Ok(self)
    }
}
