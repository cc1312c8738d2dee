//! The two ways by which a detached request reaches the application: through an internal listener
//! that has the usual routes or, in a sidecar, through a cluster that leads straight there.

use std::collections::BTreeSet;

use serde_json::Value;
use weir_core::{
    config::Policy,
    idempotency::{OUTCOME_HEADER, carried},
};

use super::parts;
use crate::envoy::{
    address::{Address, BindConfig, CidrRange, ExtraSourceAddress, SocketAddress},
    any::{Empty, Extension, to_json},
    cluster::{Cluster, Discovery, HttpProtocolOptions, LbPolicy, OriginalDstLbConfig},
    connection_manager::{
        CommonHttpOptions, ConnectionManager, CustomHeaderConfig, ForwardClientCertDetails,
        HeaderHandling, InternalAddressConfig, ServerHeaderTransformation,
    },
    duration::Seconds,
    http_filters::{DataSource, HttpFilter, Lua, Mutation, UpstreamCodec},
    listener::Listener,
};

pub const STAT_PREFIX: &str = "weir_detached";

/// Each `detach.cluster`, once.
pub fn cluster_names(config: &Policy) -> BTreeSet<&str> {
    config
        .idempotency
        .iter()
        .filter_map(|rule| Some(rule.detach.as_ref()?.cluster.as_str()))
        .collect()
}

/// The listener that takes detached requests through the same routes as all others. `routing` has the
/// connection manager's field for those, and `router` is its last filter.
pub fn listener(name: &str, routing: &Value, router: &Value) -> Value {
    let mutations = vec![
        // The callout's own router has used up the filter's `x-envoy-max-retries`.
        Mutation::set("x-envoy-max-retries", "0"),
        Mutation::set("x-weir-connection", "%CONNECTION_ID%"),
        Mutation::Remove(carried::ADDRESS_HEADER),
    ];
    let restore = Lua {
        default_source_code: DataSource::InlineString(concat!(
            include_str!("restore.lua"),
            include_str!("bound.lua")
        )),
    };
    let manager = ConnectionManager {
        stat_prefix: Some(STAT_PREFIX.into()),
        headers: unchanged_headers(),
        // `detach.timeout` ends the wait.
        stream_idle_timeout: Some(Seconds::ZERO),
        http_filters: vec![
            header_filter(mutations, &parts::outcome_format("%DYNAMIC_METADATA(weir:redirected)%")),
            HttpFilter::new("weir-restore", restore),
        ],
        ..Default::default()
    };
    let mut listener =
        to_json(&Listener { internal_listener: Some(Empty {}), ..Listener::http(name, manager) });
    let manager = &mut listener["filter_chains"][0]["filters"][0]["typed_config"];
    manager["http_filters"].as_array_mut().expect("it has two").push(router.clone());
    routing
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(field, value)| manager[field] = value.clone());
    listener
}

/// The request has been through one connection manager already, so the second must not alter it.
fn unchanged_headers() -> HeaderHandling {
    let address = CustomHeaderConfig {
        header_name: carried::ADDRESS_HEADER,
        allow_extension_to_set_address_as_trusted: true,
    };
    let everywhere = ["0.0.0.0", "::"].map(|all| CidrRange { address_prefix: all, prefix_len: 0 });
    HeaderHandling {
        original_ip_detection_extensions: Some(vec![Extension::new("weir-address", address)]),
        internal_address_config: Some(InternalAddressConfig { cidr_ranges: everywhere.into() }),
        generate_request_id: Some(false),
        forward_client_cert_details: Some(ForwardClientCertDetails::AlwaysForwardOnly),
        server_header_transformation: Some(ServerHeaderTransformation::PassThrough),
        common_http_protocol_options: Some(CommonHttpOptions {
            max_headers_count: Some(1000),
            ..Default::default()
        }),
        max_request_headers_kb: Some(96),
    }
}

/// The cluster that leads to [`listener`]. It speaks HTTP/1.1, which every application does.
pub fn listener_cluster(name: &str) -> Cluster {
    // The listener closes an idle connection after an hour, which is a cluster's default too.
    parts::cluster(name, vec![Address::internal(name)], Seconds(60.0), parts::http1())
}

/// Istio's inbound cluster connects to where the client's connection was headed. A callout has no
/// such connection, so this one reads the address from a header, which the filter always writes.
pub fn sidecar_cluster(name: &str) -> Cluster {
    let options = HttpProtocolOptions {
        http_filters: Some(vec![
            // Only the application's own answers pass an upstream filter, and a callout is tried once.
            header_filter(Vec::new(), "1 via_upstream"),
            HttpFilter::new("envoy.filters.http.upstream_codec", UpstreamCodec {}),
        ]),
        ..parts::http1()
    };
    Cluster {
        discovery: Some(Discovery::OriginalDst {
            lb_policy: LbPolicy::ClusterProvided,
            original_dst_lb_config: OriginalDstLbConfig { use_http_header: true },
        }),
        // From any other address, Istio's iptables rules would send the request back to Envoy.
        upstream_bind_config: Some(BindConfig {
            source_address: SocketAddress::new("127.0.0.6", 0),
            extra_source_addresses: vec![ExtraSourceAddress {
                address: SocketAddress::new("::6", 0),
            }],
        }),
        ..parts::cluster(name, Vec::new(), parts::APPLICATION_IDLE_TIMEOUT, options)
    }
}

/// Makes a detached request look like any other, and tells the filter who answered it: `outcome`
/// is Envoy's attempt count and response code details.
fn header_filter(extra_mutations: Vec<Mutation>, outcome: &str) -> HttpFilter {
    let removed =
        ["x-envoy-internal", "x-envoy-original-dst-host", "x-envoy-expected-rq-timeout-ms"];
    let request = removed.into_iter().map(Mutation::Remove).chain(extra_mutations).collect();
    parts::header_mutation(request, Mutation::set(OUTCOME_HEADER, outcome)).into()
}
