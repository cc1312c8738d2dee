//! Where each tag comes from.

use serde::Deserialize;

use super::{HeaderName, Name, Pointer, Size};
use crate::{
    http::{Pattern, names},
    mqtt::TopicFilter,
    tags::{UserAgentPart, metadata},
};

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "TagJson"))]
#[serde(try_from = "TagJson")]
pub struct TagRule {
    pub source: TagSource,
    pub forward: Option<HeaderName>,
    /// Whether the value must be kept out of logs and listings.
    pub is_secret: bool,
}

impl TagRule {
    pub const fn plain(source: TagSource) -> Self {
        Self { source, forward: None, is_secret: false }
    }
}

#[derive(Debug)]
pub enum TagSource {
    Header(HeaderName),
    Query(String),
    Cookie(String),
    Path {
        pattern: Pattern,
        place: usize,
    },
    Jwt {
        jwt_claim: Vec<String>,
        issuer: Issuer,
    },
    /// A filter's namespace, and the keys within it.
    Metadata(Vec<String>),
    Connection(ConnectionFact),
    UserAgent(UserAgentPart),
    /// A tag group, in lower case.
    Registry(String),
    Request(RequestFact),
    Body {
        pointer: Pointer,
        max_bytes: usize,
    },
    Mqtt(MqttFact),
    Topic(TopicFilter),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum RequestFact {
    /// The method, with HEAD counted as GET.
    Method,
    /// The whole path, in one spelling and without its query.
    Path,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum MqttFact {
    ClientId,
    Username,
}

/// Whose tokens a JWT claim is taken from.
#[derive(Debug, PartialEq, Eq)]
pub enum Issuer {
    Unstated,
    /// `"*"`: any, and the registry knows a client as `ISSUER#VALUE`.
    Any,
    Only(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum ConnectionFact {
    /// The client's IP address, as Envoy trusts it.
    Address,
    /// The URI SAN of the client's mTLS certificate.
    Peer,
    /// The name of the Envoy route.
    Route,
}

/// The tag whose value is looked up in the device registry.
#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Registry {
    /// It holds a client id, which is bound to a device.
    Client(Name),
    /// It holds a device id.
    Device(Name),
}

impl Registry {
    pub fn tag(&self) -> &Name {
        let (Self::Client(tag) | Self::Device(tag)) = self;
        tag
    }
}

impl TagSource {
    pub fn is_jwt(&self) -> bool {
        matches!(self, Self::Jwt { .. })
    }

    pub fn is_address(&self) -> bool {
        matches!(self, Self::Connection(ConnectionFact::Address))
    }

    /// Whether many users may have the same value: those behind one address, gateway or firmware.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Connection(_) | Self::UserAgent(_) | Self::Request(_))
    }

    pub fn is_mqtt(&self) -> bool {
        matches!(self, Self::Mqtt(_) | Self::Topic(_))
    }

    fn looks_secret(&self) -> bool {
        let is_credential = |name: &str| names::is_credential(&name.to_ascii_lowercase());
        match self {
            Self::Header(name) => is_credential(name),
            Self::Query(name) => is_credential(name),
            Self::Cookie(_) => true,
            Self::Path { pattern, .. } => pattern.parameters().any(|(_, name)| is_credential(name)),
            Self::Jwt { jwt_claim: path, .. } | Self::Metadata(path) => {
                path.last().is_some_and(|name| is_credential(name))
            }
            Self::Body { pointer, .. } => {
                pointer.steps().last().is_some_and(|name| is_credential(name))
            }
            Self::Connection(_) | Self::UserAgent(_) | Self::Registry(_) => false,
            Self::Request(_) | Self::Mqtt(_) | Self::Topic(_) => false,
        }
    }
}

/// A tag has exactly one source.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct TagJson {
    /// A request header.
    header: Option<HeaderName>,
    /// A query parameter.
    query: Option<String>,
    /// A cookie.
    cookie: Option<String>,
    /// The one parameter of a pattern such as `/devices/{id}/**`.
    path: Option<Pattern>,
    /// A claim that Envoy's `jwt_authn` filter verified: its name, or a pointer such as `/org/id`.
    jwt: Option<String>,
    /// With `jwt`: take the claim from this issuer only, or with `*` from any.
    issuer: Option<String>,
    /// Envoy's dynamic metadata: the namespace of a filter, and then the keys within it.
    metadata: Option<Vec<String>>,
    /// Something that Envoy knows about the connection.
    connection: Option<ConnectionFact>,
    /// A part of the `User-Agent` header.
    user_agent: Option<UserAgentPart>,
    /// A tag group in the device registry, or `device` for the id, or `presence`.
    registry: Option<Name>,
    /// A part of the request line.
    request: Option<RequestFact>,
    /// A field of a JSON, form or multipart body, by a pointer such as `/user/name`.
    body: Option<Pointer>,
    /// With `body`: a larger body is refused. Default: `64KB`; at most `1MB`.
    max_body: Option<Size>,
    /// A field of an MQTT client's CONNECT.
    mqtt: Option<MqttFact>,
    /// The one parameter of a topic filter such as `sites/{site}/#`.
    topic: Option<String>,
    /// Also send the value upstream in this header. A client's own copy is removed.
    forward: Option<HeaderName>,
    /// Show only a digest of the value. Default: for a cookie, or a name like a credential's.
    secret: Option<bool>,
}

impl TryFrom<TagJson> for TagRule {
    type Error = String;

    #[inline]
    fn try_from(json: TagJson) -> Result<Self, String> {
        if json.issuer.is_some() && json.jwt.is_none() {
            return Err("expected `issuer` only beside `jwt`".to_owned());
        }
        if json.forward.as_ref().is_some_and(|header| header.starts_with(':')) {
            return Err("expected `forward` to name a header other than `host`".to_owned());
        }
        let max_bytes = json.max_body.map_or(64 << 10, |size| size.0);
        if json.max_body.is_some() && json.body.is_none() || max_bytes > Size::megabyte().0 {
            return Err("expected `max_body` only beside `body`, and at most \"1MB\"".to_owned());
        }
        let sources = [
            json.request.map(TagSource::Request),
            json.body.map(|pointer| TagSource::Body { pointer, max_bytes }),
            json.mqtt.map(TagSource::Mqtt),
            json.topic.as_deref().map(topic_source).transpose()?,
            json.header.map(TagSource::Header),
            json.query.map(TagSource::Query),
            json.cookie.map(TagSource::Cookie),
            json.metadata.map(metadata_source).transpose()?,
            json.path.map(path_source).transpose()?,
            json.jwt.map(|jwt_claim| jwt_source(jwt_claim, json.issuer)),
            json.connection.map(TagSource::Connection),
            json.user_agent.map(TagSource::UserAgent),
            json.registry.map(|group| TagSource::Registry(group.to_ascii_lowercase())),
        ];
        let mut given = sources.into_iter().flatten();
        match (given.next(), given.next()) {
            (Some(source), None) => {
                let is_secret = json.secret.unwrap_or_else(|| source.looks_secret());
                Ok(Self { is_secret, source, forward: json.forward })
            }
            _ => Err("expected exactly one of `header`, `query`, `cookie`, `path`, `jwt`, \
                      `metadata`, `connection`, `user_agent`, `registry`, `request`, `body`, `mqtt` \
                      and `topic`"
                .to_owned()),
        }
    }
}

fn path_source(pattern: Pattern) -> Result<TagSource, &'static str> {
    match pattern.parameters().map(|(place, _)| place).collect::<Vec<_>>()[..] {
        [place] => Ok(TagSource::Path { pattern, place }),
        _ => Err("expected `path` to have exactly one {parameter}"),
    }
}

fn topic_source(text: &str) -> Result<TagSource, String> {
    let filter = Some(text.parse::<TopicFilter>()?).filter(|it| it.parameter_count() == 1);
    Ok(TagSource::Topic(filter.ok_or("expected `topic` to have exactly one {parameter}")?))
}

fn metadata_source(path: Vec<String>) -> Result<TagSource, &'static str> {
    match &path[..] {
        [namespace, ..] if namespace == metadata::JWT_NAMESPACE => {
            Err("expected `jwt` for a verified claim, because that keeps issuers apart")
        }
        [_, _, ..] => Ok(TagSource::Metadata(path)),
        _ => Err("expected `metadata` to be a filter's namespace and at least one key"),
    }
}

fn jwt_source(jwt_claim: String, issuer: Option<String>) -> TagSource {
    let jwt_claim =
        jwt_claim.parse::<Pointer>().map_or(vec![jwt_claim], |pointer| pointer.steps().to_vec());
    let issuer = match issuer {
        None => Issuer::Unstated,
        Some(any) if any == "*" => Issuer::Any,
        Some(one) => Issuer::Only(one),
    };
    TagSource::Jwt { jwt_claim, issuer }
}
