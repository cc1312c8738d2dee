//! One atomic change to one device, checked as it is built.

use std::collections::BTreeMap;

use serde::Serialize;
use weir_core::tags::registry::{MAX_TEXT_BYTES, RESERVED_GROUPS};

use crate::{Error, Name, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Change {
    device: String,
    delete: bool,
    set: BTreeMap<String, String>,
    unset: Vec<String>,
    bind: Vec<String>,
    unbind: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<Event>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
struct Event {
    online: bool,
    /// Sorts as text. An event that does not sort after the last one is dropped.
    order: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<String>,
}

impl Change {
    /// By itself, this registers the device if it is new.
    pub fn to(device: &str) -> Result<Self> {
        Ok(Self { device: text("device id", device)?, ..Self::default() })
    }

    pub fn device(&self) -> &str {
        &self.device
    }

    /// The first client that it binds.
    pub(super) fn bound(&self) -> Option<&str> {
        self.bind.first().map(|client| &**client)
    }

    pub fn set(&mut self, group: &str, value: &str) -> Result<()> {
        self.set.insert(group_name(group)?, text("tag value", value)?);
        Ok(())
    }

    pub fn unset(&mut self, group: &str) -> Result<()> {
        group_name(group).map(|group| self.unset.push(group))
    }

    /// A client belongs to one device, so this takes it from any other.
    pub fn bind(&mut self, client: &str) -> Result<()> {
        text("client id", client).map(|client| self.bind.push(client))
    }

    pub fn unbind(&mut self, client: &str) -> Result<()> {
        text("client id", client).map(|client| self.unbind.push(client))
    }

    #[must_use]
    pub fn delete(self) -> Self {
        Self { delete: true, ..self }
    }

    pub(super) fn event(self, online: bool, order: String, client: Option<&str>) -> Result<Self> {
        let client = client.map(|client| text("client id", client)).transpose()?;
        Ok(Self { event: Some(Event { online, order, client }), ..self })
    }
}

/// A value may be forwarded as a header, so it has no control characters.
fn text(what: &str, given: &str) -> Result<String> {
    if (1..=MAX_TEXT_BYTES).contains(&given.len()) && !given.contains(char::is_control) {
        return Ok(given.to_owned());
    }
    let shown: String = given.chars().take(40).collect();
    Err(Error::invalid(format!(
        "expected a {what} of 1 to {MAX_TEXT_BYTES} bytes with no control characters, found {shown:?}"
    )))
}

pub(super) fn group_name(given: &str) -> Result<String> {
    let group = given.parse::<Name>().map_err(Error::invalid)?.to_ascii_lowercase();
    if RESERVED_GROUPS.contains(&group.as_str()) {
        return Err(Error::invalid(format!("the tag group `{group}` is kept by Weir itself")));
    }
    Ok(group)
}
