//! Tags as people may see them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::digest::Hasher;

const MAX_SHOWN_BYTES: usize = 128;
const MASKED: &str = "secret:";

/// A long value is cut short, and ends in a digest. Overrides and bills go by what is shown, so two
/// values must not look alike.
pub fn shown(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    if text.len() <= MAX_SHOWN_BYTES {
        return text.into_owned();
    }
    let end = format!("...{:016x}", Hasher::new("label").part(bytes).finish().number());
    let start = text.get(..text.floor_char_boundary(MAX_SHOWN_BYTES - end.len()));
    start.unwrap_or_default().to_owned() + &end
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
