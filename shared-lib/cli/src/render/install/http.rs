//! Adds the HTTP filter to each connection manager, with a detach listener for each set of routes.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use weir_core::{
    config::{Policy, Protocol},
    digest::Hasher,
    idempotency::carried,
};

use super::{
    Installation, list_mut,
    listeners::{self, HTTP_FILTER, has_type, is_weir},
};
use crate::{
    checks::{
        buffer,
        detach::not_carried,
        routes::{self, cluster_names},
        search::{each_route, has_field, items_mut},
    },
    envoy::{
        any::to_json,
        connection_manager::ConnectionManager,
        duration::Seconds,
        http_filters::{HeaderMutation, HttpFilter, ROUTER, Router},
    },
    render::{detach, parts},
};

const ROUTE_FILTER: &str = "weir-route";
const ROUTING_FIELDS: [&str; 2] = ["route_config", "rds"];
/// While a packet waits for its verdict, Envoy holds what follows it, and resets a WebSocket past this.
const WEBSOCKET_BUFFER_BYTES: usize = 32 << 20;
/// Envoy's own.
const DEFAULT_IDLE_TIMEOUT: Seconds = Seconds(300.0);

/// What a detach listener copies of a connection manager.
#[derive(PartialEq)]
pub struct Routing {
    pub routes: Value,
    pub router: Value,
}

/// What ends the names of the filter and the detach clusters for the routing at this place.
pub fn suffix(place: usize) -> String {
    if place == 0 { String::new() } else { format!("-{}", place + 1) }
}

impl Installation<'_> {
    pub(super) fn add_http(
        &mut self,
        bootstrap: &mut Value,
        config: &Policy,
        json: &str,
    ) -> Result<()> {
        self.remove_detach(bootstrap)?;
        let clusters = bootstrap["static_resources"]["clusters"].clone();
        let knows_clusters = bootstrap["dynamic_resources"]["cds_config"].is_null();
        let mut chosen = listeners::choose::<ConnectionManager>(
            bootstrap,
            &self.args.listeners,
            Protocol::Http,
        )?;
        if knows_clusters
            && chosen.iter().any(|listener| has_field(listener, "transport_socket"))
            && chosen
                .iter_mut()
                .flat_map(|it| listeners::managers(it))
                .all(|it| needs_no_tls(it, &clusters))
        {
            self.detach_target = carried::TARGET_CHECKED_LISTENER;
        }

        let (mut routings, mut keyed_clusters) = (Vec::new(), BTreeSet::new());
        for listener in chosen {
            let label = listeners::label(listener);
            self.prepare_listener(listener, config);
            for manager in listeners::managers(listener) {
                let added = self.add_to_manager(manager, config, json, &mut routings);
                added.with_context(|| format!("the listener {label}"))?;
                let keyed = routes::keyed(config, &manager["route_config"]).into_iter();
                keyed_clusters.extend(keyed.flat_map(|(_, route)| cluster_names(&route["route"])));
            }
        }
        self.close_idle_connections_first(bootstrap, config, &keyed_clusters);
        self.add_detach(bootstrap, config, &routings)
    }

    fn prepare_listener(&mut self, listener: &mut Value, config: &Policy) {
        self.raise(
            listener,
            "per_connection_buffer_limit_bytes",
            buffer::DEFAULT_BYTES,
            buffer::needed_bytes(config),
        );
        if !config.idempotency.is_empty() && listener["traffic_direction"].is_null() {
            // So that a drain can close this listener and leave the one for detached requests open.
            listener["traffic_direction"] = "INBOUND".into();
        }
    }

    fn add_to_manager(
        &mut self,
        manager: &mut Value,
        config: &Policy,
        json: &str,
        routings: &mut Vec<Routing>,
    ) -> Result<()> {
        let read = ConnectionManager::deserialize(&*manager)
            .context("cannot read its connection manager")?;
        let router = manager["http_filters"].as_array().and_then(|filters| filters.last()).cloned();
        let router = router.filter(|it| has_type::<Router>(it) || it["name"] == ROUTER);
        let router = router.context("expected the router last in `http_filters`")?;
        self.prepare_manager(manager, &read, config);
        if let Some(routes) = manager.get_mut("route_config") {
            self.prepare_routes(routes, config)?;
        } else {
            self.note(
                "routes that come from RDS were not checked; run `weir doctor` once Envoy has them",
            );
        }

        if let Some(timeout) = parts::max_detach_timeout(config)
            .filter(|_| !has_field(&manager["route_config"], "timeout"))
        {
            self.note(format!(
                "on a route with no `timeout`, a detached request gets {}s",
                timeout.as_secs()
            ));
        }
        let routing = Routing { routes: detached_routes(manager, config), router };
        let shared = routings
            .iter()
            .position(|other| *other == routing || detach::cluster_names(config).is_empty());
        let suffix = suffix(shared.unwrap_or(routings.len()));
        routings.extend(shared.is_none().then_some(routing));
        let json = parts::with_clusters(json, None, |name| [name, &suffix].concat())?;
        let weir = self.weir_filter(&[HTTP_FILTER, &suffix].concat(), config, &json);
        for filters in listeners::http_filter_lists(manager) {
            filters.retain(|filter| !is_weir(filter) && filter["name"] != ROUTE_FILTER);
            let router =
                filters.pop().context("expected the router last in an upgrade's `filters`")?;
            self.verify_jwts(filters, config)?;
            // It changes nothing, but asks for the route. After `jwt_authn` or Lua has cleared the
            // route, Weir would otherwise still be told the old one.
            let ask_for_route = to_json(&HttpFilter::new(ROUTE_FILTER, HeaderMutation::default()));
            filters.extend(
                config
                    .goes_by_route()
                    .then_some(ask_for_route)
                    .into_iter()
                    .chain([weir.clone(), router]),
            );
        }
        Ok(())
    }

    fn prepare_manager(&mut self, manager: &mut Value, read: &ConnectionManager, config: &Policy) {
        let usual = match read.stream_idle_timeout {
            None if !config.reads_mqtt() => Some(DEFAULT_IDLE_TIMEOUT.into()),
            None | Some(Seconds::ZERO) => Some(parts::LONG_IDLE_TIMEOUT),
            Some(_) => self.args.idle_timeout.map(|given| given.duration()),
        };
        let wanted = usual.map(|usual| parts::idle_timeout(config, self.args.idle_timeout, usual));
        if let Some(wanted) =
            wanted.filter(|&it| it != read.stream_idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT))
        {
            manager["stream_idle_timeout"] = to_json(&wanted);
            self.note(format!(
                "set `stream_idle_timeout` to {}s; --idle-timeout sets another",
                wanted.0
            ));
        }

        let address_fields =
            ["use_remote_address", "xff_num_trusted_hops", "original_ip_detection_extensions"];
        if config.goes_by_address() && address_fields.iter().all(|field| manager[field].is_null()) {
            manager["use_remote_address"] = true.into();
            self.note("set `use_remote_address`, so that no client can choose its address; behind a load balancer, add `xff_num_trusted_hops`");
        }
        if let Some(options) = manager.get_mut("http2_protocol_options") {
            self.raise(
                options,
                "initial_stream_window_size",
                usize::MAX,
                buffer::needed_bytes(config),
            );
        }
    }

    fn prepare_routes(&mut self, routes: &mut Value, config: &Policy) -> Result<()> {
        for host in items_mut(routes, "virtual_hosts") {
            let routes = list_mut(host, "routes")?;
            routes.retain(|route| route["name"] != parts::MIRROR_ROUTE);
            if let Some(service) = config.service.as_ref().filter(|_| config.grpc_replay) {
                routes.insert(0, to_json(&parts::mirror_route(&service.cluster)));
            }
        }
        // Cached documents are kept apart by their route's name, so other routes must not get the same.
        let digest = Hasher::new("routes").part(routes.to_string()).finish().to_string();
        let forwarding = each_route(routes)
            .filter(|it| it.get("route").is_some() && it["name"] != parts::MIRROR_ROUTE);
        for (place, route) in forwarding.enumerate() {
            ensure!(
                config.service.as_ref().is_none_or(
                    |service| !cluster_names(&route["route"]).contains(&service.cluster)
                ),
                "a route leads to the cluster that `service.cluster` names; give the service's another name"
            );
            if config.lookups.iter().any(|rule| rule.caches()) && route["name"].is_null() {
                route["name"] = format!("route-{}-{place}", &digest[..8]).into();
                self.note("named the routes that had no name, so that requests can share cached documents");
            }
            if config.reads_mqtt()
                && !has_field(route, "per_request_buffer_limit_bytes")
                && route["request_body_buffer_limit"].is_null()
            {
                route["request_body_buffer_limit"] = WEBSOCKET_BUFFER_BYTES.into();
            }
        }
        Ok(())
    }

    fn raise(&mut self, settings: &mut Value, field: &str, default: usize, needed: usize) {
        if settings[field].as_u64().map_or(default, |bytes| bytes as usize) < needed {
            settings[field] = needed.into();
            self.note(format!("raised `{field}` to {needed}, the largest `max_body`"));
        }
    }
}

/// Whether its routes are at hand, and nothing behind Weir uses a fact of a TLS connection.
fn needs_no_tls(manager: &Value, clusters: &Value) -> bool {
    let router = manager["http_filters"].as_array().and_then(|filters| filters.last());
    manager.get("route_config").is_some_and(|routes| {
        routes.get("vhds").is_none()
            && not_carried(&json!([routes, router, clusters]), true).is_none()
    })
}

/// A route's default timeout of 15 s would cut a detached request short, so only the copy gets another.
fn detached_routes(manager: &Value, config: &Policy) -> Value {
    let mut copy = json!({});
    for field in ROUTING_FIELDS.into_iter().filter(|field| manager.get(field).is_some()) {
        copy[field] = manager[field].clone();
    }
    let timeout = to_json(&parts::max_detach_timeout(config).map(Seconds::from));
    let routes = copy.get_mut("route_config").into_iter().flat_map(each_route);
    for action in routes.filter_map(|route| route.get_mut("route")?.as_object_mut()) {
        action.entry("timeout").or_insert(timeout.clone());
    }
    copy
}
