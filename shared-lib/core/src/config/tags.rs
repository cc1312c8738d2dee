//! Where each tag comes from.

use serde::Deserialize;

use super::{HeaderName, Name, Pointer};
use crate::{
    http::{Pattern, names_a_credential},
    tags::UserAgentPart,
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
    pub const fn of_connection(fact: ConnectionFact) -> Self {
        Self { source: TagSource::Connection(fact), forward: None, is_secret: false }
    }
}

#[derive(Debug)]
pub enum TagSource {
    Header(HeaderName),
    Query(String),
    Path {
        pattern: Pattern,
        place: usize,
    },
    Jwt {
        claim: Vec<String>,
        issuer: Option<String>,
    },
    Connection(ConnectionFact),
    UserAgent(UserAgentPart),
    /// A tag group, in lower case.
    Registry(String),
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
    /// Whether the value proves who is calling.
    pub fn is_verified(&self) -> bool {
        matches!(self, Self::Jwt { .. } | Self::Connection(ConnectionFact::Peer))
    }

    fn is_secret(&self) -> bool {
        match self {
            Self::Header(name) => names_a_credential(name),
            Self::Query(name) => names_a_credential(&name.to_ascii_lowercase()),
            _ => false,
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
    /// The one parameter of a pattern such as `/devices/{id}/**`.
    path: Option<Pattern>,
    /// A claim that Envoy's `jwt_authn` filter verified: its name, or a pointer such as `/org/id`.
    jwt: Option<String>,
    /// With `jwt`: take the claim from this issuer only.
    issuer: Option<String>,
    /// Something that Envoy knows about the connection.
    connection: Option<ConnectionFact>,
    /// A part of the `User-Agent` header.
    user_agent: Option<UserAgentPart>,
    /// A tag group in the device registry, or `device` for the id, or `presence`.
    registry: Option<Name>,
    /// Also send the value upstream in this header. A client's own copy is removed.
    forward: Option<HeaderName>,
}

impl TryFrom<TagJson> for TagRule {
    type Error = String;

    fn try_from(json: TagJson) -> Result<Self, String> {
        if json.issuer.is_some() && json.jwt.is_none() {
            return Err("expected `issuer` only beside `jwt`".to_owned());
        }
        if json.forward.as_ref().is_some_and(|header| header.starts_with(':')) {
            return Err("expected `forward` to name a header other than `host`".to_owned());
        }
        let sources = [
            json.header.map(TagSource::Header),
            json.query.map(TagSource::Query),
            json.path.map(path_source).transpose()?,
            json.jwt.map(|claim| jwt_source(claim, json.issuer)),
            json.connection.map(TagSource::Connection),
            json.user_agent.map(TagSource::UserAgent),
            json.registry.map(|group| TagSource::Registry(group.to_ascii_lowercase())),
        ];
        let mut given = sources.into_iter().flatten();
        match (given.next(), given.next()) {
            (Some(source), None) => {
                Ok(Self { is_secret: source.is_secret(), source, forward: json.forward })
            }
            _ => Err("expected exactly one of `header`, `query`, `path`, `jwt`, `connection`, \
                      `user_agent` and `registry`"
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

fn jwt_source(claim: String, issuer: Option<String>) -> TagSource {
    let claim = claim.parse::<Pointer>().map_or(vec![claim], |pointer| pointer.steps().to_vec());
    TagSource::Jwt { claim, issuer }
}
