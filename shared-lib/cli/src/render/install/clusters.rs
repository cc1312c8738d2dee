//! Adds the service's cluster and the detach listeners, and has applications' clusters close first.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use weir_core::config::Policy;

use super::{
    Installation,
    http::{Routing, suffix},
    list_mut,
    listeners::has_type,
    resources,
};
use crate::{
    checks::search::find_fields,
    envoy::{
        any::{Any, Message, to_json},
        bootstrap::InternalListener,
        cluster::HttpProtocolOptions,
        duration::Seconds,
        health_check::Codec,
    },
    render::{
        detach, health_check,
        host_port::{HostPort, cluster_of},
        parts,
    },
};

/// The service closes an idle connection after 130 s.
const SERVICE_IDLE_TIMEOUT: Seconds = Seconds(60.0);
/// What the service's cluster keeps when it gets other hosts.
const TRANSPORT_FIELDS: [&str; 3] =
    ["transport_socket", "transport_socket_matches", "upstream_bind_config"];
/// With one of these, a cluster would stop using it if it got `typed_extension_protocol_options`.
const OLD_HTTP_OPTIONS: [&str; 5] = [
    "common_http_protocol_options",
    "http2_protocol_options",
    "http_protocol_options",
    "protocol_selection",
    "upstream_http_protocol_options",
];

impl Installation<'_> {
    pub(super) fn add_service(&self, bootstrap: &mut Value, config: &Policy) -> Result<()> {
        let Some(name) = config.service.as_ref().map(|service| &*service.cluster) else {
            return Ok(());
        };
        let (given, usual) = (&self.args.service[..], [HostPort::loopback(7070)]);
        let replicas = if given.is_empty() { &usual } else { given };
        let mut cluster = cluster_of(replicas, |hosts| {
            parts::cluster(name, hosts, SERVICE_IDLE_TIMEOUT, parts::as_downstream())
        });
        if !matches!(replicas, [only] if !only.is_name()) {
            cluster = health_check::add_to(cluster, Codec::Http1);
        }
        let clusters = list_mut(&mut bootstrap["static_resources"], "clusters")?;
        match clusters.iter_mut().find(|other| other["name"] == name) {
            Some(_) if given.is_empty() => {}
            Some(old) => {
                let mut new = to_json(&cluster);
                for field in TRANSPORT_FIELDS.into_iter().filter(|field| old.get(field).is_some()) {
                    new[field] = old[field].clone();
                }
                *old = new;
            }
            None => clusters.push(to_json(&cluster)),
        }
        Ok(())
    }

    pub(super) fn remove_detach(&self, bootstrap: &mut Value) -> Result<()> {
        let is_detach = |listener: &mut Value| {
            find_fields(listener, "stat_prefix").iter().any(|it| **it == detach::STAT_PREFIX)
        };
        let all = &mut bootstrap["static_resources"];
        let names = Vec::from_iter(
            list_mut(all, "listeners")?.extract_if(.., is_detach).map(|it| it["name"].clone()),
        );
        if !names.is_empty() {
            list_mut(all, "clusters")?.retain(|cluster| !names.contains(&cluster["name"]));
        }
        Ok(())
    }

    pub(super) fn add_detach(
        &self,
        bootstrap: &mut Value,
        config: &Policy,
        routings: &[Routing],
    ) -> Result<()> {
        for (place, Routing { routes, router }) in routings.iter().enumerate() {
            for name in detach::cluster_names(config)
                .into_iter()
                .map(|name| [name, &suffix(place)].concat())
            {
                let pieces = [
                    ("listeners", detach::listener(&name, routes, router)),
                    ("clusters", to_json(&detach::listener_cluster(&name))),
                ];
                for (kind, piece) in pieces {
                    let all = list_mut(&mut bootstrap["static_resources"], kind)?;
                    ensure!(
                        all.iter().all(|it| it["name"] != name),
                        "one of its {kind} is named {name:?}; give `detach.cluster` another name"
                    );
                    all.push(piece);
                }
                let extensions = list_mut(bootstrap, "bootstrap_extensions")?;
                if !extensions.iter().any(has_type::<InternalListener>) {
                    extensions.push(to_json(&InternalListener::extension()));
                }
            }
        }
        Ok(())
    }

    /// See [`parts::APPLICATION_IDLE_TIMEOUT`]. A cluster that has a timeout of its own keeps it.
    pub(super) fn close_idle_connections_first(
        &mut self,
        bootstrap: &mut Value,
        config: &Policy,
        keyed: &BTreeSet<String>,
    ) {
        for cluster in resources(bootstrap, "clusters") {
            let name = cluster["name"].as_str().unwrap_or_default().to_owned();
            if !keyed.contains(&name)
                || config.service.as_ref().is_some_and(|it| it.cluster == name)
            {
                continue;
            }
            let has_typed = cluster["typed_extension_protocol_options"]
                .get(HttpProtocolOptions::NAME)
                .is_some();
            let options = if !has_typed
                && OLD_HTTP_OPTIONS.iter().any(|field| cluster.get(field).is_some())
            {
                cluster
            } else {
                &mut cluster["typed_extension_protocol_options"][HttpProtocolOptions::NAME]
            };
            if options.is_null() {
                *options = to_json(&Any::pack(parts::http1()));
            }
            if options["common_http_protocol_options"]["idle_timeout"].is_null() {
                options["common_http_protocol_options"]["idle_timeout"] =
                    json!(parts::APPLICATION_IDLE_TIMEOUT);
                self.note(format!("the cluster {name} now closes idle connections after 1s, before the application does"));
            }
        }
    }
}
