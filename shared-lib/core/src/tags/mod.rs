//! Tags: named facts about a request.

pub mod registry;
mod user_agent;

use std::fmt;

use serde::{Deserialize, Serialize};
pub use user_agent::UserAgentPart;

use crate::{
    config::{Config, ConnectionFact, Registry, TagRule, TagSource},
    digest::Hasher,
    http::Request,
};
use registry::{Device, Find};

/// Longer values are cut short in logs and listings. Keys always use all of a value.
const MAX_SHOWN_BYTES: usize = 128;
const MASKED: &str = "secret:";

/// What the proxy knows about a request beyond its headers.
pub trait Proxy {
    /// A claim of the JWT that the proxy verified.
    fn claim(&self, path: &[String]) -> Option<Vec<u8>>;
    fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>>;

    fn issuer(&self) -> Option<Vec<u8>> {
        self.claim(&["iss".to_owned()])
    }

    /// The verified issuer and subject. Envoy removes a token that it verified, so this may be all
    /// that is left of the credential.
    fn principal(&self) -> Vec<Vec<u8>> {
        let subject = || self.claim(&["sub".to_owned()]).unwrap_or_default();
        self.issuer().map(|issuer| vec![issuer, subject()]).unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct Tag<'c> {
    pub name: &'c str,
    pub rule: &'c TagRule,
    pub value: Vec<u8>,
    /// A claim means nothing without its issuer: two issuers may both have a user 1.
    pub issuer: Option<Vec<u8>>,
}

impl Tag<'_> {
    /// What a key is made from.
    pub fn identity(&self) -> [&[u8]; 2] {
        [self.issuer.as_deref().unwrap_or_default(), &self.value]
    }

    pub fn label(&self) -> Label {
        let text = |bytes: &[u8]| {
            String::from_utf8_lossy(bytes.get(..MAX_SHOWN_BYTES).unwrap_or(bytes)).into_owned()
        };
        let value = if self.rule.is_secret { mask(&self.value) } else { text(&self.value) };
        Label { tag: self.name.to_owned(), value, issuer: self.issuer.as_deref().map(text) }
    }
}

/// Stands for a credential, and tells it from others.
pub fn mask(secret: &[u8]) -> String {
    format!("{MASKED}{:08x}", Hasher::new("secret").part(secret).finish().number() as u32)
}

/// A tag as people may see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub tag: String,
    pub value: String,
    pub issuer: Option<String>,
}

impl Label {
    pub fn is_masked(&self) -> bool {
        self.value.starts_with(MASKED)
    }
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

/// The tags that a request has. An empty value counts as missing.
#[derive(Debug, Default)]
pub struct Tags<'c>(Vec<Tag<'c>>);

impl<'c> Tags<'c> {
    /// Reads every tag but those of the registry.
    pub fn read(config: &'c Config, request: &Request, proxy: &impl Proxy) -> Self {
        let mut verified_issuer = None;
        let mut tags = Self::default();
        for (name, rule) in &config.tags {
            let mut issuer = None;
            let value = match &rule.source {
                TagSource::Header(header) => joined(request.headers.all(header)),
                TagSource::Query(parameter) => joined(request.query(parameter)),
                TagSource::Path { pattern, place } => {
                    let path = request.path.readings().find(|path| pattern.matches(path));
                    path.and_then(|path| path.get(*place).cloned())
                }
                TagSource::Jwt { claim, issuer: wanted } => {
                    issuer = verified_issuer.get_or_insert_with(|| proxy.issuer()).clone();
                    let accepted = issuer.as_ref().is_some_and(|issuer| {
                        wanted.as_ref().is_none_or(|wanted| wanted.as_bytes() == issuer)
                    });
                    accepted.then(|| proxy.claim(claim)).flatten()
                }
                TagSource::Connection(fact) => proxy.connection(*fact),
                TagSource::UserAgent(part) => {
                    request.headers.text("user-agent").and_then(|text| part.of(text)).map(Vec::from)
                }
                TagSource::Registry(_) => None,
            };
            tags.add(name, rule, value, issuer);
        }
        tags
    }

    /// What to ask the registry, if the config has one and the request says who it is.
    pub fn registry_question(&self, config: &Config) -> Option<Find> {
        let registry = config.registry.as_ref()?;
        let id = String::from_utf8(self.get(registry.tag())?.value.clone()).ok()?;
        (id.len() <= registry::MAX_TEXT_BYTES).then_some(match registry {
            Registry::Client(_) => Find::Client(id),
            Registry::Device(_) => Find::Device(id),
        })
    }

    pub fn add_device(&mut self, config: &'c Config, device: &Device) {
        for (name, rule) in &config.tags {
            if let TagSource::Registry(group) = &rule.source {
                self.add(name, rule, device.tag(group).map(Vec::from), None);
            }
        }
    }

    fn add(
        &mut self,
        name: &'c str,
        rule: &'c TagRule,
        value: Option<Vec<u8>>,
        issuer: Option<Vec<u8>>,
    ) {
        let value = value.filter(|value| !value.is_empty());
        self.0.extend(value.map(|value| Tag { name, rule, value, issuer }));
    }

    /// Adds the client's address if a limit may need it in place of a missing tag. Asking the proxy has
    /// a cost, so this is not done for every request.
    pub fn add_stand_in(&mut self, config: &Config, proxy: &impl Proxy) {
        static ADDRESS: TagRule = TagRule::of_connection(ConnectionFact::Address);
        let lacks_one = self.0.len() < config.tags.len();
        if lacks_one && !config.limits.is_empty() && self.get("address").is_none() {
            self.add("address", &ADDRESS, proxy.connection(ConnectionFact::Address), None);
        }
    }

    pub fn get(&self, name: &str) -> Option<&Tag<'c>> {
        self.0.iter().find(|tag| tag.name == name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tag<'c>> {
        self.0.iter()
    }
}

/// Repeated values are one value, as in HTTP: taking just one would let the application and Weir
/// each see another.
fn joined(mut values: impl Iterator<Item = impl Into<Vec<u8>>>) -> Option<Vec<u8>> {
    let first = values.next()?.into();
    Some(values.fold(first, |mut all, next| {
        all.push(b',');
        all.extend(next.into());
        all
    }))
}
