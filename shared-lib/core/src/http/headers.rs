//! Header lists. Names are lower case, as Envoy gives them; values are any bytes.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Headers(Vec<(String, ByteBuf)>);

impl Headers {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_slice()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().find_map(|(other, value)| (other == name).then_some(value))
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.iter().filter_map(move |(other, value)| (other == name).then_some(value))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get(name)?).ok()
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.trim().parse().ok()
    }

    /// The members of a comma-separated header, over all of its lines.
    pub fn members(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let members = self.all(name).flat_map(|line| line.split(|&byte| byte == b','));
        members.map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
    }

    /// `content-type` in lower case, without its parameters.
    pub fn media_type(&self) -> String {
        let value = self.text("content-type").unwrap_or_default();
        value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
    }

    pub fn is_json(&self) -> bool {
        let media_type = self.media_type();
        media_type == "application/json" || media_type.ends_with("+json")
    }

    pub fn add(&mut self, name: impl Into<String>, value: impl Into<Vec<u8>>) {
        self.0.push((name.into(), ByteBuf::from(value)));
    }

    pub fn set(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        self.remove(name);
        self.add(name, value);
    }

    pub fn remove(&mut self, name: &str) {
        self.retain(|other| other != name);
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|(name, _)| keep(name));
    }

    pub fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }
}

impl<N: Into<String>, V: Into<Vec<u8>>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), ByteBuf::from(value))).collect())
    }
}

/// Whether a header or a query parameter of this lower-case name usually carries a secret.
pub fn names_a_credential(name: &str) -> bool {
    const MARKS: [&str; 10] = [
        "auth", "cookie", "token", "secret", "password", "session", "jwt", "api-key", "api_key",
        "apikey",
    ];
    !name.starts_with(':') && MARKS.iter().any(|mark| name.contains(mark))
}
