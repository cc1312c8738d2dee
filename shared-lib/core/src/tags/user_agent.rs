//! A light reading of `User-Agent`: enough to tell firmware versions and kinds of client apart.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum UserAgentPart {
    /// `sensor-fw` in `sensor-fw/2.1 (esp32)`.
    Product,
    /// `2.1` in `sensor-fw/2.1 (esp32)`.
    Version,
    /// `bot`, `mobile`, `browser` or `other`.
    Kind,
}

impl UserAgentPart {
    pub fn of(self, user_agent: &str) -> Option<&str> {
        let first = user_agent.split([' ', '(']).next()?;
        match self {
            Self::Product => first.split('/').next(),
            Self::Version => first.split('/').nth(1),
            Self::Kind => Some(kind(&user_agent.to_ascii_lowercase())),
        }
    }
}

fn kind(user_agent: &str) -> &'static str {
    const KINDS: [(&str, &[&str]); 3] = [
        ("bot", &["bot/", "bot;", "crawler", "spider"]),
        ("mobile", &["android", "iphone", "ipad", "mobile"]),
        ("browser", &["mozilla/"]),
    ];
    let found = KINDS.iter().find(|(_, marks)| marks.iter().any(|mark| user_agent.contains(mark)));
    found.map_or("other", |(kind, _)| kind)
}
