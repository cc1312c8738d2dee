//! Which requests a rule applies to.

use std::{collections::BTreeMap, net::IpAddr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de};

use super::{Name, scalars::AnyOf};
use crate::{
    fit::Fit,
    http::{Pattern, Request},
    mqtt::{Demand, PacketType, TopicFilter},
    tags::Tags,
};

/// Every condition that is given must hold.
#[derive(Debug, Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Match {
    /// Any of these methods.
    methods: Option<AnyOf<String>>,
    /// Any of these hosts, without a port. `*.example.com` matches its subdomains.
    host: Option<AnyOf<Host>>,
    /// Any of these paths.
    path: Option<AnyOf<Pattern>>,
    /// Makes a limit one on MQTT packets. The conditions above are then about a WebSocket's request.
    pub(super) mqtt: Option<MqttMatch>,
    /// For each tag, any of these values. `*` is any value; `10.0.0.0/8` is a range of addresses.
    tags: BTreeMap<Name, AnyOf<Wanted>>,
    /// Requests to leave out: each a path, or conditions like these.
    except: Vec<Except>,
}

#[derive(Debug, Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct MqttMatch {
    /// Default: `publish`, or for a `concurrent` limit `connect`.
    pub packets: Option<Vec<PacketType>>,
    /// Any of these topic filters.
    pub topic: Option<AnyOf<TopicFilter>>,
}

impl MqttMatch {
    fn fit(&self, demand: Demand) -> Fit {
        let fit_topic = |filters: &AnyOf<TopicFilter>| {
            Fit::any(filters.0.iter().filter_map(|filter| Some(filter.fit(demand.topic?))))
        };
        Fit::from(self.packets.as_ref().is_none_or(|packets| packets.contains(&demand.packet)))
            .and(|| self.topic.as_ref().map_or(Fit::Surely, fit_topic))
    }
}

/// A request's head, with one reading of its path.
type Head<'h> = (&'h [Vec<u8>], &'h Request);

impl Match {
    pub fn fit(&self, request: &Request, tags: &Tags) -> Fit {
        Fit::from(self.mqtt.is_none()).and(|| self.fit_readings(request, None, tags))
    }

    /// `upgrade` is the request that opened the packet's WebSocket.
    pub fn fit_packet(&self, demand: Demand, upgrade: Option<&Request>, tags: &Tags) -> Fit {
        Fit::from(self.is_about(demand.packet)).and(|| match upgrade {
            Some(request) => self.fit_readings(request, Some(demand), tags),
            None => self.fit_reading(None, Some(demand), tags),
        })
    }

    /// A quick first look, before any tag is read.
    pub fn may_apply(&self, request: &Request) -> bool {
        self.mqtt.is_none() && self.may_fit_head(request)
    }

    /// The same for the packets on this WebSocket.
    pub fn may_apply_within(&self, upgrade: &Request) -> bool {
        self.mqtt.is_some() && self.may_fit_head(upgrade)
    }

    pub fn is_about(&self, packet: PacketType) -> bool {
        self.mqtt.iter().flat_map(|mqtt| &mqtt.packets).any(|packets| packets.contains(&packet))
    }

    /// Empty if any path matches.
    pub fn paths(&self) -> &[Pattern] {
        self.path.as_ref().map_or(&[], |paths| &paths.0)
    }

    pub(super) fn is_about_http(&self) -> bool {
        self.path.is_some() || self.methods.is_some() || self.host.is_some()
    }

    fn may_fit_head(&self, request: &Request) -> bool {
        request.path.readings().any(|path| self.fit_head(path, request).is_possible())
    }

    fn fit_readings(&self, request: &Request, demand: Option<Demand>, tags: &Tags) -> Fit {
        let fit = |path| self.fit_reading(Some((path, request)), demand, tags);
        Fit::agreed(request.path.readings().map(fit))
    }

    fn fit_reading(&self, head: Option<Head>, demand: Option<Demand>, tags: &Tags) -> Fit {
        let fit_tag = |(name, wanted): (&Name, &AnyOf<Wanted>)| {
            let is_wanted = |value: &[u8]| wanted.0.iter().any(|one| one.is(value));
            tags.get(name).map_or(Fit::No, |tag| tag.fit(is_wanted))
        };
        let fit_mqtt = |mqtt: &MqttMatch| demand.map_or(Fit::No, |demand| mqtt.fit(demand));
        let excepted = self.except.iter().map(|except| except.0.fit_reading(head, demand, tags));
        head.map_or_else(|| (!self.is_about_http()).into(), |(path, it)| self.fit_head(path, it))
            .and(|| self.mqtt.as_ref().map_or(Fit::Surely, fit_mqtt))
            .and(|| Fit::all(self.tags.iter().map(fit_tag)))
            .and(|| !Fit::any(excepted))
    }

    fn fit_head(&self, path: &[Vec<u8>], request: &Request) -> Fit {
        let fit_path = |patterns: &AnyOf<Pattern>| {
            let fits = patterns.0.iter().map(|pattern| pattern.fit(path));
            if request.path.is_unreadable() { Fit::Maybe } else { Fit::any(fits) }
        };
        let fit_method = |methods: &AnyOf<String>| {
            Fit::any(methods.0.iter().map(|method| request.fit_method(method)))
        };
        let fit_host = |hosts: &AnyOf<Host>| {
            let host = request.host();
            hosts.0.iter().any(|wanted| wanted.is(&host)).into()
        };
        (self.path.as_ref().map_or(Fit::Surely, fit_path))
            .and(|| self.methods.as_ref().map_or(Fit::Surely, fit_method))
            .and(|| self.host.as_ref().map_or(Fit::Surely, fit_host))
    }

    pub(super) fn names_methods(&self) -> bool {
        self.methods.is_some()
    }

    pub fn names_method(&self, method: &str) -> bool {
        self.methods.iter().flat_map(|named| &named.0).any(|it| it.eq_ignore_ascii_case(method))
    }

    /// A value, here or in an exception, that a tag of addresses could never have.
    pub(super) fn non_address(&self, is_address: &impl Fn(&Name) -> bool) -> Option<&str> {
        let own = self.tags.iter().filter(|(name, _)| is_address(name));
        let own = own.flat_map(|(_, wanted)| &wanted.0).find_map(|wanted| match wanted {
            Wanted::Text(text) => Some(text.as_str()),
            Wanted::Any | Wanted::Addresses(..) => None,
        });
        own.or_else(|| self.except.iter().find_map(|except| except.0.non_address(is_address)))
    }

    /// Every tag that is named here or in an exception.
    pub(super) fn tag_names(&self) -> Vec<&Name> {
        self.tags.keys().chain(self.excepted_tag_names()).collect()
    }

    pub(super) fn excepted_tag_names(&self) -> Vec<&Name> {
        self.except.iter().flat_map(|except| except.0.tag_names()).collect()
    }
}

/// In lower case.
#[derive(Debug)]
struct Host(String);

impl Host {
    fn is(&self, host: &str) -> bool {
        self.0.strip_prefix('*').map_or(self.0 == host, |suffix| host.ends_with(suffix))
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains(':') && !text.ends_with(']') {
            return Err("expected a host without a port");
        }
        Ok(Self(text.trim_end_matches('.').to_ascii_lowercase()))
    }
}

/// One value of a tag.
#[derive(Debug)]
enum Wanted {
    Any,
    Text(String),
    /// With the text that it was written as.
    Addresses(IpNet, String),
}

impl Wanted {
    fn is(&self, value: &[u8]) -> bool {
        let address = || Some(str::from_utf8(value).ok()?.parse::<IpAddr>().ok()?.to_canonical());
        match self {
            Self::Any => true,
            Self::Text(text) => text.as_bytes() == value,
            Self::Addresses(range, text) => {
                text.as_bytes() == value || address().is_some_and(|ip| range.contains(&ip))
            }
        }
    }
}

impl FromStr for Wanted {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (start, bits) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        let range = match (start.parse::<IpAddr>(), bits) {
            _ if text == "*" => return Ok(Self::Any),
            (Err(_), _) => return Ok(Self::Text(text.to_owned())),
            (Ok(address), None) => Some(address.to_canonical().into()),
            (Ok(address), Some(bits)) => {
                bits.parse().ok().and_then(|n| IpNet::new(address, n).ok())
            }
        };
        let expected = || format!("expected a range such as \"10.0.0.0/8\", found {text:?}");
        range.map(|range| Self::Addresses(range, text.to_owned())).ok_or_else(expected)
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
    Match(Box<Match>),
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
                Ok(Match { path: Some(AnyOf(vec![path])), ..Match::default() })
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Match, A::Error> {
                Match::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Visitor).map(Self)
    }
}
