//! Tags as people may see them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::digest::Hasher;

/// Longer values are cut short in logs and listings. Keys always use all of a value.
const MAX_SHOWN_BYTES: usize = 128;
const MASKED: &str = "secret:";

pub fn shown(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..MAX_SHOWN_BYTES).unwrap_or(bytes)).into_owned()
}

/// A short digest to show in place of a credential.
pub fn mask(secret: &[u8]) -> String {
    format!("{MASKED}{:016x}", Hasher::new("secret").part(secret).finish().number())
}

/// Whether this is what [`mask`] gives, and not a value itself.
pub fn is_masked(shown: &str) -> bool {
    shown.starts_with(MASKED)
}

/// A tag as people may see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub tag: String,
    pub value: String,
    pub issuer: Option<String>,
}

impl fmt::Display for Label {
    /// `tag=value`, escaped so that a value cannot pose as another tag or another line.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
        const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'"').add(b'\\');
        write!(f, "{}={}", self.tag, utf8_percent_encode(&self.value, ESCAPED))
    }
}

/// Items on one line, with spaces between.
pub fn describe(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    use fmt::Write;
    let mut line = String::with_capacity(64);
    for item in items {
        let _ = write!(line, "{}{item}", if line.is_empty() { "" } else { " " });
    }
    line
}
