//! Checks that a limit's settings fit one another and the filter's protocol.

use std::collections::BTreeMap;

use super::{Cost, Limit, Name, Protocol, TagRule, TagSource, file};
use crate::{SECOND, limits::Algorithm, mqtt::PacketType};

/// Says which packets an MQTT limit is about, if it does not.
#[inline]
pub(super) fn complete(limit: &mut Limit, protocol: Protocol) {
    if protocol == Protocol::Mqtt {
        limit.matches.mqtt.get_or_insert_default();
    }
    let is_slots = limit.quota.algorithm() == Algorithm::Concurrent;
    let usual = if is_slots { PacketType::Connect } else { PacketType::Publish };
    if let Some(mqtt) = &mut limit.matches.mqtt {
        mqtt.packets.get_or_insert(vec![usual]);
    }
}

pub(super) fn counts_by_topic(limit: &Limit, tags: &BTreeMap<Name, TagRule>) -> bool {
    let mut sources = limit.per.iter().filter_map(|name| Some(&tags.get(name)?.source));
    sources.any(|source| matches!(source, TagSource::Topic(_)))
}

/// The first field that is wrong, and what was expected there.
#[inline]
pub(super) fn fault(limit: &Limit, config: &file::Config) -> Option<(&'static str, &'static str)> {
    let is_slots = limit.quota.algorithm() == Algorithm::Concurrent;
    let is_calendar = matches!(limit.quota.algorithm(), Algorithm::Calendar(..));
    let (mqtt, is_about) = (limit.matches.mqtt.as_ref(), |packet| limit.matches.is_about(packet));
    let has_topics = is_about(PacketType::Publish) || is_about(PacketType::Subscribe);
    let is_mqtt_tag = |name| config.tags.get(name).is_some_and(|tag| tag.source.is_mqtt());
    [
        (
            is_calendar && config.service.is_none(),
            ".quota",
            "a top-level `service`, which has the time zones and saves the usage",
        ),
        (limit.delay > 60 * SECOND, ".delay", "at most \"1m\""),
        (limit.delay > 0 && is_calendar, ".delay", "none on a `quota`, whose turn is too far off"),
        (
            limit.settle.is_some() && is_slots,
            ".settle",
            "none on `concurrent`, which spends nothing",
        ),
        (
            limit.settle.is_some() && mqtt.is_some(),
            ".settle",
            "none on MQTT, which has no response",
        ),
        (
            matches!(limit.cost, Cost::Of(_)) && mqtt.is_none(),
            ".cost",
            "\"bytes\" only with `match.mqtt`",
        ),
        (
            mqtt.is_none() && limit.per.iter().any(is_mqtt_tag),
            ".match",
            "`mqtt`, since `per` has a tag that only MQTT packets have",
        ),
        (
            config.protocol == Protocol::Mqtt && limit.matches.is_about_http(),
            ".match",
            "no `path`, `host` or `methods` where `protocol` is \"mqtt\"",
        ),
        (
            mqtt.is_some() && !has_topics && !is_about(PacketType::Connect),
            ".match.mqtt.packets",
            "at least one packet",
        ),
        (
            is_about(PacketType::Connect) && counts_by_topic(limit, &config.tags),
            ".per",
            "no `topic` tag beside \"connect\", which has no topic",
        ),
        (is_slots && has_topics, ".match.mqtt.packets", "only \"connect\" on `concurrent`"),
        (
            mqtt.is_some_and(|mqtt| mqtt.topic.is_some()) && is_about(PacketType::Connect),
            ".match.mqtt.topic",
            "none beside \"connect\", which has no topic",
        ),
    ]
    .into_iter()
    .find_map(|(is_wrong, field, expected)| is_wrong.then_some((field, expected)))
}
