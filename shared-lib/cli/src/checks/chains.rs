//! Finds the Weir filters in an Envoy's filter chains, and the chains that ought to have one.

use weir_core::config::Policy;

use super::{
    installed::{InstalledFilter, as_weir},
    proxy::Proxy,
    report::{
        Level::{self, Problem},
        Report,
    },
};
use crate::envoy::{
    any::Any,
    connection_manager::ConnectionManager,
    http_filters::{HttpFilter, Rbac},
    listener::Listener,
    network_filters::NetworkRbac,
    with_json::WithJson,
};

/// Returns the filter JSON of each filter that it found.
pub fn check_all(proxy: &Proxy, report: &mut Report) -> Vec<Policy> {
    let (mut configs, mut guarded) = (Vec::new(), Vec::new());
    for listener in proxy.listeners() {
        let before = configs.len();
        for manager in listener.connection_managers() {
            configs.extend(check_chain(
                proxy,
                listener,
                Some(&manager),
                manager.http_filters.iter().collect(),
                report,
            ));
        }
        for chain in listener.chains() {
            configs.extend(check_chain(
                proxy,
                listener,
                None,
                chain.filters.iter().map(|it| &it.0).collect(),
                report,
            ));
        }
        guarded.push((&*listener.name, configs.len() > before));
    }
    if configs.is_empty() {
        let finding = "no listener has a Weir filter; add it with `weir render`. If you have, Envoy's log \
                       says why it refused it, or in Istio the EnvoyFilter's selector, port or SNI matches nothing";
        report.add(Problem, "filter", finding);
    }
    if guarded.contains(&("virtualInbound", true)) && guarded.contains(&("main_internal", false)) {
        let finding = "callers that arrive over HBONE bypass Weir; apply `weir render istio` again";
        report.add(Problem, "filter", finding);
    }
    report.drop_repeats();
    configs
}

/// With no `manager`, they are network filters.
fn check_chain(
    proxy: &Proxy,
    listener: &WithJson<Listener>,
    manager: Option<&ConnectionManager>,
    filters: Vec<&HttpFilter>,
    report: &mut Report,
) -> Vec<Policy> {
    let (undelivered, mut configs) = (Any::default(), Vec::new());
    let chain =
        Vec::from_iter(filters.iter().map(|it| proxy.typed_config(it).unwrap_or(&undelivered)));
    for (index, HttpFilter { name, .. }) in filters.iter().enumerate() {
        let prefix = chain[index].unpack::<Rbac>().map(|rbac| rbac.rules_stat_prefix);
        let prefix = prefix.or(chain[index].unpack::<NetworkRbac>().map(|rbac| rbac.stat_prefix));
        if prefix.as_deref() == Some("wasm-default-deny") {
            let finding = format!(
                "{name}: Istio could not fetch the module, and denies every request; check its URL \
                 and sha256, and the log of istio-proxy"
            );
            report.add(Problem, "module", finding);
        }
        let Some((plugin, config)) = as_weir(chain[index]) else { continue };
        let (before, after) = (&chain[..index], &chain[index + 1..]);
        let kind = if manager.is_some() { "" } else { ", for MQTT" };
        report.add(Level::Ok, "filter", format!("{name}: namespace {}{kind}", config.namespace));
        let (none, plugin) = (ConnectionManager::default(), &plugin);
        let filter = InstalledFilter {
            name,
            proxy,
            listener,
            manager: manager.unwrap_or(&none),
            before,
            after,
            plugin,
            config: &config,
        };
        let faults = if manager.is_some() { filter.check_http() } else { filter.check_network() };
        for (check, (level, finding)) in
            faults.into_iter().filter_map(|(check, it)| Some((check, it?)))
        {
            report.add(level, check, format!("{name}: {finding}"));
        }
        configs.push(config);
    }
    configs
}
