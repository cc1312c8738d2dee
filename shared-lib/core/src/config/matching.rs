//! Which requests a rule applies to.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de};

use super::Name;
use crate::{
    http::{Pattern, Request},
    tags::Tags,
};

/// Every condition that is given must hold.
#[derive(Debug, Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Match {
    /// Any of these methods.
    methods: Option<AnyOf>,
    /// Any of these hosts, without a port. `*.example.com` matches its subdomains.
    host: Option<AnyOf>,
    pub path: Option<Pattern>,
    /// For each tag, any of these values. `*` is any value; `10.0.0.0/8` is a range of addresses.
    tags: BTreeMap<Name, AnyOf>,
    /// Requests to leave out: each a path, or conditions like these.
    except: Vec<Except>,
}

impl Match {
    pub fn applies(&self, request: &Request, tags: &Tags) -> bool {
        request.path.readings().any(|path| self.applies_to(path, request, tags))
    }

    /// As [`Self::applies`], for one reading of the path.
    pub fn applies_to(&self, path: &[Vec<u8>], request: &Request, tags: &Tags) -> bool {
        self.fits_head(path, request)
            && self.tags.iter().all(|(name, wanted)| {
                tags.get(name).is_some_and(|tag| wanted.any(|text| fits_tag(text, &tag.value)))
            })
            && !self.except.iter().any(|except| except.0.applies_to(path, request, tags))
    }

    /// A quick first look, before any tag is read.
    pub fn may_apply(&self, request: &Request) -> bool {
        request.path.readings().any(|path| self.fits_head(path, request))
    }

    fn fits_head(&self, path: &[Vec<u8>], request: &Request) -> bool {
        self.path.as_ref().is_none_or(|pattern| pattern.matches(path))
            && self.methods.as_ref().is_none_or(|methods| {
                methods.any(|method| method.eq_ignore_ascii_case(request.method()))
            })
            && self.fits_host(request)
    }

    fn fits_host(&self, request: &Request) -> bool {
        self.host.as_ref().is_none_or(|hosts| {
            let host = request.host();
            hosts.any(|wanted| match wanted.strip_prefix('*') {
                Some(suffix) => host.ends_with(&suffix.to_ascii_lowercase()),
                None => wanted.eq_ignore_ascii_case(&host),
            })
        })
    }

    pub(super) fn names_methods(&self) -> bool {
        self.methods.is_some()
    }

    /// A host that no request could match.
    pub(super) fn host_with_port(&self) -> Option<&String> {
        let mut hosts = self.host.iter().flat_map(|hosts| &hosts.0);
        let own = hosts.find(|host| host.contains(':') && !host.ends_with(']'));
        own.or_else(|| self.except.iter().find_map(|except| except.0.host_with_port()))
    }

    /// Every tag that is named here or in an exception.
    pub(super) fn tag_names(&self) -> Vec<&Name> {
        self.tags.keys().chain(self.excepted_tag_names()).collect()
    }

    pub(super) fn excepted_tag_names(&self) -> Vec<&Name> {
        self.except.iter().flat_map(|except| except.0.tag_names()).collect()
    }
}

fn fits_tag(wanted: &str, value: &[u8]) -> bool {
    let in_range = || {
        let address: IpAddr = str::from_utf8(value).ok()?.parse().ok()?;
        Some(wanted.parse::<IpNet>().ok()?.contains(&address))
    };
    wanted == "*" || wanted.as_bytes() == value || wanted.contains('/') && in_range() == Some(true)
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "OneOrMany")]
struct AnyOf(Vec<String>);

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl TryFrom<OneOrMany> for AnyOf {
    type Error = &'static str;

    fn try_from(given: OneOrMany) -> Result<Self, Self::Error> {
        match given {
            OneOrMany::One(text) => Ok(Self(vec![text])),
            OneOrMany::Many(list) if list.is_empty() => Err("expected at least one value"),
            OneOrMany::Many(list) => Ok(Self(list)),
        }
    }
}

impl AnyOf {
    fn any(&self, fits: impl Fn(&str) -> bool) -> bool {
        self.0.iter().any(|text| fits(text))
    }
}

#[derive(Debug)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "PathOrMatch"))]
struct Except(Match);

#[cfg(feature = "schema")]
#[derive(schemars::JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "it only describes `Except` to the schema")]
enum PathOrMatch {
    Path(Pattern),
    Match(Match),
}

// By hand, because an untagged enum would hide which field is wrong.
impl<'de> Deserialize<'de> for Except {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Match;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a path or a match object")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Match, E> {
                let path = Pattern::try_from(text.to_owned()).map_err(E::custom)?;
                Ok(Match { path: Some(path), ..Match::default() })
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Match, A::Error> {
                Match::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Visitor).map(Self)
    }
}
