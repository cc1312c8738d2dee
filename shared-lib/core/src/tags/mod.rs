//! Tags: named facts about a request.

mod body;
mod label;
pub mod metadata;
pub mod registry;
mod user_agent;
mod value;

use std::borrow::Cow;

pub use label::{Label, describe, is_masked, mask, shown};
use serde_json::Value as Json;
pub use user_agent::UserAgentPart;
pub use value::Form;

use crate::{
    config::{
        ConnectionFact, Issuer, MqttFact, Name, Policy, Registry, RequestFact, TagRule, TagSource,
    },
    fit::Fit,
    http::Request,
    mqtt::Connect,
    refusal::{Reason, Refusal},
};
use registry::{Device, Find};
use value::Value;

/// What the proxy knows about a request beyond its headers.
pub trait Proxy {
    /// Dynamic metadata, by a filter's namespace and the keys within it.
    fn metadata(&self, path: &[&str]) -> Option<Json>;

    fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>>;

    /// Whom the client's certificate names, in a form that outlasts its renewal.
    fn certificate(&self) -> Option<Vec<u8>> {
        self.connection(ConnectionFact::Peer)
    }
}

#[derive(Clone, Debug)]
pub struct Tag<'c> {
    pub name: &'c str,
    pub rule: &'c TagRule,
    value: Value,
    /// A JWT claim means nothing without its issuer: two issuers may both have a user 1.
    pub issuer: Option<Vec<u8>>,
}

impl Tag<'_> {
    pub fn form(&self) -> &Form {
        &self.value.form
    }

    /// The issuer and the value, for an idempotency key.
    pub fn identity(&self) -> [&[u8]; 2] {
        [self.issuer.as_deref().unwrap_or_default(), &self.value.bytes]
    }

    /// The same for a limit's key.
    pub fn counted(&self) -> [&[u8]; 2] {
        let [issuer, value] = self.identity();
        [issuer, self.value.counted.as_deref().unwrap_or(value)]
    }

    /// Whether it is counted in lower case.
    pub fn is_folded(&self) -> bool {
        matches!(self.rule.source, TagSource::Body { .. } | TagSource::Request(RequestFact::Path))
    }

    /// The value as text, with a list's members joined by commas. `None` if copies conflict.
    pub fn text(&self) -> Option<Cow<'_, [u8]>> {
        match self.form() {
            Form::Plain | Form::Respelled => Some(self.value.bytes.as_slice().into()),
            Form::List(members) => Some(members.join(&b',').into()),
            Form::Conflicting(_) | Form::Unreadable(_) => None,
        }
    }

    /// Refuses a tag that has no one value to count by.
    pub fn check(&self) -> Result<(), Refusal> {
        let detail = || format!("The request gives different values for `{}`.", self.name);
        match self.form() {
            Form::Conflicting(_) => Err(Reason::MalformedTag.because(detail())),
            Form::Unreadable(reason) => {
                Err(reason.because(format!("The body cannot be read for `{}`.", self.name)))
            }
            _ => Ok(()),
        }
    }

    pub fn fit(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Fit {
        let Value { bytes, form, counted } = &self.value;
        match form {
            Form::Plain => Fit::of(is_wanted(bytes), || counted.as_deref().is_some_and(is_wanted)),
            Form::Respelled => Fit::of(false, || is_wanted(bytes)),
            Form::List(members) => members.iter().any(|member| is_wanted(member)).into(),
            Form::Unreadable(_) => Fit::Maybe,
            Form::Conflicting(copies) => {
                Fit::of(false, || copies.is_empty() || copies.iter().any(|copy| is_wanted(copy)))
            }
        }
    }

    pub fn label(&self) -> Label {
        let [_, counted] = self.counted();
        let value = match self.form() {
            _ if self.rule.is_secret => mask(counted),
            Form::List(members) => label::shown(&members.join(&b',')),
            _ => label::shown(counted),
        };
        Label { tag: self.name.to_owned(), value, issuer: self.issuer.as_deref().map(label::shown) }
    }
}

/// The tags that a request has. An empty value counts as missing.
#[derive(Debug, Default)]
pub struct Tags<'c> {
    found: Vec<Tag<'c>>,
    /// Set while the registry is down.
    unanswered: Option<&'c Policy>,
}

impl<'c> Tags<'c> {
    /// Reads the tags of the request's head and of its connection.
    pub fn read(config: &'c Policy, request: &Request, proxy: &impl Proxy) -> Self {
        let metadata = |start: &[&str], rest: &[String]| {
            let path = start.iter().copied().chain(rest.iter().map(String::as_str));
            Value::of_json(proxy.metadata(&path.collect::<Vec<_>>())?)
        };
        let (jwt, payload) = (metadata::JWT_NAMESPACE, config.jwt_payload.as_str());
        let mut verified_issuer = None;
        let mut tags = Self::default();
        for (name, rule) in &config.tags {
            let mut issuer = None;
            let value = match &rule.source {
                TagSource::Header(header) => Value::of_header(request, header),
                TagSource::Query(parameter) => Value::of_copies(request.query(parameter)),
                TagSource::Cookie(cookie) => Value::of_cookie(request, cookie),
                TagSource::Path { pattern, place } => Value::of_path(request, pattern, *place),
                TagSource::Jwt { jwt_claim, issuer: wanted } => {
                    let read = || Some(metadata(&[jwt, payload, "iss"], &[])?.bytes);
                    issuer.clone_from(verified_issuer.get_or_insert_with(read));
                    let accepted = issuer.as_ref().is_some_and(|issuer| match wanted {
                        Issuer::Only(wanted) => wanted.as_bytes() == issuer,
                        Issuer::Unstated | Issuer::Any => true,
                    });
                    accepted.then(|| metadata(&[jwt, payload], jwt_claim)).flatten()
                }
                TagSource::Metadata(path) => metadata(&[], path),
                TagSource::Connection(ConnectionFact::Address) => address(config, proxy),
                TagSource::Connection(fact) => proxy.connection(*fact).map(Value::plain),
                TagSource::UserAgent(part) => {
                    let agent = request.headers.text("user-agent");
                    agent.and_then(|text| part.of(text)).map(Value::plain)
                }
                TagSource::Request(RequestFact::Method) => Some(Value::of_method(request)),
                TagSource::Request(RequestFact::Path) => Some(Value::of_whole_path(request)),
                TagSource::Registry(_) | TagSource::Body { .. } => None,
                TagSource::Mqtt(_) | TagSource::Topic(_) => None,
            };
            tags.add(name, rule, value, issuer);
        }
        tags.doubt_device(config);
        tags
    }

    /// `body` is all of it, or why that is not to be had.
    pub fn add_body(&mut self, config: &'c Policy, request: &Request, body: Result<&[u8], Reason>) {
        self.add_each(config, |source| match source {
            TagSource::Body { pointer, max_bytes } => {
                body::value(request, body, pointer, *max_bytes)
            }
            _ => None,
        });
        self.doubt_device(config);
    }

    pub fn add_client(&mut self, config: &'c Policy, connect: &Connect) {
        self.add_each(config, |source| match source {
            TagSource::Mqtt(MqttFact::ClientId) => Some(Value::plain(connect.client_id.clone())),
            TagSource::Mqtt(MqttFact::Username) => Some(Value::plain(connect.username.clone())),
            _ => None,
        });
        self.found.shrink_to_fit();
    }

    pub fn add_topic(&mut self, config: &'c Policy, topic: &str) {
        self.add_each(config, |source| match source {
            TagSource::Topic(filter) => filter.parameter(topic).map(Value::plain),
            _ => None,
        });
    }

    /// Forgets the tags that may differ from one packet of a connection to the next.
    pub fn forget_packet(&mut self) {
        let lasts =
            |tag: &Tag| !matches!(tag.rule.source, TagSource::Topic(_) | TagSource::Registry(_));
        self.found.retain(lasts);
        self.unanswered = None;
    }

    /// A client that is unclear may be any device.
    fn doubt_device(&mut self, config: &'c Policy) {
        let client = config.registry.as_ref().and_then(|registry| self.get(registry.tag()));
        if client.is_some_and(|client| client.check().is_err()) {
            self.add_groups(config, |_| Some(Value::conflicting(Vec::new())));
        }
    }

    /// What to ask the registry, if the config has one and the request says who it is.
    pub fn registry_question(&self, config: &Policy) -> Option<Find> {
        let registry = config.registry.as_ref()?;
        let tag = self.get(registry.tag())?;
        let id = match (&tag.rule.source, &tag.issuer) {
            // With a `#` in it, one issuer could spell another's ids.
            (TagSource::Jwt { issuer: Issuer::Any, .. }, Some(issuer)) => {
                (!issuer.contains(&b'#')).then_some([&issuer[..], b"#", &tag.text()?].concat())?
            }
            _ => tag.text()?.into_owned(),
        };
        let id = String::from_utf8(id).ok().filter(|id| id.len() <= registry::MAX_TEXT_BYTES)?;
        Some(match registry {
            Registry::Client(_) => Find::Client(id),
            Registry::Device(_) => Find::Device(id),
        })
    }

    pub fn add_device(&mut self, config: &'c Policy, device: &Device) {
        let client = config.registry.as_ref().and_then(|registry| self.get(registry.tag()));
        let is_sure = client.is_none_or(|client| *client.form() != Form::Respelled);
        self.add_groups(config, |group| {
            Value::of_copies(device.tag(group).map(|value| (is_sure, value)).into_iter())
        });
    }

    /// Notes that the registry is down, so that its tags are unknown rather than missing.
    pub fn do_without_registry(&mut self, config: &'c Policy) {
        self.unanswered = Some(config);
    }

    /// The client's own id, if all that it lacks of these tags would have come from the registry.
    /// Counted by its address instead, it would share a quota with every device behind that.
    pub fn registry_stand_in(&self, wanted: &[Name]) -> Option<&Tag<'c>> {
        let config = self.unanswered?;
        let is_from_registry = |name: &Name| {
            matches!(config.tags.get(name), Some(TagRule { source: TagSource::Registry(_), .. }))
        };
        let lacks_no_other =
            wanted.iter().all(|name| self.get(name).is_some() || is_from_registry(name));
        self.get(config.registry.as_ref()?.tag()).filter(|_| lacks_no_other)
    }

    fn add_groups(&mut self, config: &'c Policy, value_of: impl Fn(&str) -> Option<Value>) {
        self.add_each(config, |source| match source {
            TagSource::Registry(group) => value_of(group),
            _ => None,
        });
    }

    fn add_each(&mut self, config: &'c Policy, value_of: impl Fn(&TagSource) -> Option<Value>) {
        for (name, rule) in &config.tags {
            self.add(name, rule, value_of(&rule.source), None);
        }
    }

    fn add(
        &mut self,
        name: &'c str,
        rule: &'c TagRule,
        value: Option<Value>,
        issuer: Option<Vec<u8>>,
    ) {
        let value = value.filter(|value| !value.bytes.is_empty());
        self.found.extend(value.map(|value| Tag { name, rule, value, issuer }));
    }

    /// Adds the client's address if a limit may count by it in place of a missing tag. Asking the
    /// proxy has a cost, so this is not done for every request.
    pub fn add_fallback_address(&mut self, config: &Policy, proxy: &impl Proxy) {
        static ADDRESS: TagRule = TagRule::plain(TagSource::Connection(ConnectionFact::Address));
        let lacks_one = self.found.len() < config.tags.len();
        if lacks_one && !config.limits.is_empty() && self.get("address").is_none() {
            self.add("address", &ADDRESS, address(config, proxy), None);
        }
    }

    pub fn get(&self, name: &str) -> Option<&Tag<'c>> {
        self.found.iter().find(|tag| tag.name == name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tag<'c>> {
        self.found.iter()
    }
}

fn address(config: &Policy, proxy: &impl Proxy) -> Option<Value> {
    Some(Value::of_address(proxy.connection(ConnectionFact::Address)?, config.ipv6_prefix))
}
