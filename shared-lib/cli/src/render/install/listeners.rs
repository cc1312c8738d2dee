//! Finds the listeners to guard, their filters, and Weir's own among those.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use weir_core::config::Protocol;

use super::resources;
use crate::{
    checks::{as_weir, search::items_mut},
    envoy::{
        any::{Any, Message},
        connection_manager::ConnectionManager,
    },
};

pub const HTTP_FILTER: &str = "weir";
pub const MQTT_FILTER: &str = "weir-mqtt";

/// Listeners with different routes need different detach clusters. The filter `weir-2` is the one
/// whose clusters' names end in `-2`.
pub fn suffix_of(filter: &str) -> Option<&str> {
    let suffix = filter.strip_prefix(HTTP_FILTER)?;
    (suffix.is_empty() || suffix.strip_prefix('-')?.parse::<u32>().is_ok()).then_some(suffix)
}

/// Under any name if its configuration is at hand, and otherwise under one that this program gives.
pub fn is_weir(filter: &Value) -> bool {
    match Any::deserialize(&filter["typed_config"]) {
        Ok(config) if as_weir(&config).is_some() => true,
        _ => filter["name"]
            .as_str()
            .is_some_and(|name| name == MQTT_FILTER || suffix_of(name).is_some()),
    }
}

pub fn has_type<M: Message>(filter: &Value) -> bool {
    filter["typed_config"]["@type"].as_str().is_some_and(|url| url.ends_with(M::NAME))
}

pub fn chains(listener: &mut Value) -> impl Iterator<Item = &mut Value> {
    listener.as_object_mut().into_iter().flatten().flat_map(|(field, value)| {
        match (&**field, value) {
            ("filter_chains", Value::Array(chains)) => chains.iter_mut().collect(),
            ("default_filter_chain", chain) => vec![chain],
            _ => Vec::new(),
        }
    })
}

pub fn managers(listener: &mut Value) -> impl Iterator<Item = &mut Value> {
    let filters = chains(listener).flat_map(|chain| items_mut(chain, "filters"));
    filters
        .filter(|filter| has_type::<ConnectionManager>(filter))
        .map(|filter| &mut filter["typed_config"])
}

/// A manager's `http_filters`, and those of each upgrade that has its own.
pub fn http_filter_lists(manager: &mut Value) -> impl Iterator<Item = &mut Vec<Value>> {
    let lists = manager.as_object_mut().into_iter().flatten().flat_map(|(field, value)| {
        match (&**field, value) {
            ("http_filters", filters) => vec![filters],
            ("upgrade_configs", Value::Array(all)) => {
                all.iter_mut().filter_map(|it| it.get_mut("filters")).collect()
            }
            _ => Vec::new(),
        }
    });
    lists.filter_map(Value::as_array_mut).filter(|filters| !filters.is_empty())
}

/// Every list of filters in which Weir may stand for this protocol.
pub fn filter_lists(bootstrap: &mut Value, protocol: Protocol) -> Vec<&mut Vec<Value>> {
    resources(bootstrap, "listeners").flat_map(|listener| lists_of(listener, protocol)).collect()
}

fn lists_of(listener: &mut Value, protocol: Protocol) -> Vec<&mut Vec<Value>> {
    match protocol {
        Protocol::Http => managers(listener).flat_map(http_filter_lists).collect(),
        Protocol::Mqtt => {
            chains(listener).filter_map(|chain| chain.get_mut("filters")?.as_array_mut()).collect()
        }
    }
}

pub fn label(listener: &Value) -> String {
    listener["name"].as_str().map_or_else(|| port(listener), String::from)
}

fn port(listener: &Value) -> String {
    listener["address"]["socket_address"]["port_value"].to_string().replace('"', "")
}

fn is_named(listener: &Value, name: &str) -> bool {
    listener["name"] == name || port(listener) == name
}

pub fn check_choice(bootstrap: &mut Value, names: &[String]) -> Result<()> {
    ensure!(
        bootstrap["dynamic_resources"]["lds_config"].is_null() || !names.is_empty(),
        "its listeners come from LDS, and would be left unguarded; add Weir where those are made, or \
         name static ones with --listener"
    );
    let all = Vec::from_iter(resources(bootstrap, "listeners").map(|listener| &*listener));
    ensure!(!all.is_empty(), "it has no listener in `static_resources`");
    if let Some(unknown) =
        names.iter().find(|name| !all.iter().any(|listener| is_named(listener, name)))
    {
        bail!(
            "it has no listener {unknown:?}, only {}",
            Vec::from_iter(all.into_iter().map(label)).join(", ")
        );
    }
    Ok(())
}

/// The listeners to guard, among those that have the network filter `M`.
pub fn choose<'v, M: Message>(
    bootstrap: &'v mut Value,
    names: &[String],
    protocol: Protocol,
) -> Result<Vec<&'v mut Value>> {
    let (mut chosen, mut passed_over) = (Vec::new(), None);
    for listener in resources(bootstrap, "listeners") {
        let is_inbound = listener.get("internal_listener").is_none()
            && listener["traffic_direction"] != "OUTBOUND";
        let is_wanted =
            names.iter().any(|name| is_named(listener, name)) || names.is_empty() && is_inbound;
        let has_filter = chains(listener)
            .flat_map(|chain| items_mut(chain, "filters"))
            .any(|it| has_type::<M>(it));
        if is_wanted && has_filter {
            chosen.push(listener);
        } else if lists_of(listener, protocol).iter().any(|filters| filters.iter().any(is_weir)) {
            bail!(
                "the listener {} has Weir already; name it with --listener too, or take Weir out of it",
                label(listener)
            );
        } else if has_filter {
            passed_over = Some(label(listener));
        }
    }
    let kind =
        if protocol == Protocol::Http { "an HTTP connection manager" } else { "a `tcp_proxy`" };
    let hint = passed_over.map(|name| {
        format!("; to guard {name}, which is OUTBOUND or was not named, give --listener {name}")
    });
    ensure!(!chosen.is_empty(), "no listener to guard has {kind}{}", hint.unwrap_or_default());
    Ok(chosen)
}
