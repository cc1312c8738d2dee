//! A user's own Envoy configuration, as JSON whose every field is kept.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::files::read_text;

/// Envoy takes one item in place of a list of these.
const LISTS: [&str; 13] = [
    "bootstrap_extensions",
    "clusters",
    "domains",
    "endpoints",
    "filter_chains",
    "filters",
    "http_filters",
    "lb_endpoints",
    "listeners",
    "request_headers_to_add",
    "request_mirror_policies",
    "routes",
    "virtual_hosts",
];
/// The other fields that Weir reads or writes, if their names have several words.
const FIELDS: [&str; 45] = [
    "clear_route_cache",
    "common_http_protocol_options",
    "config_discovery",
    "default_filter_chain",
    "dynamic_resources",
    "envoy_internal_address",
    "filter_state",
    "filter_state_rules",
    "forward_payload_header",
    "claim_to_headers",
    "http2_protocol_options",
    "http_protocol_options",
    "idle_timeout",
    "initial_stream_window_size",
    "internal_listener",
    "internal_redirect_policy",
    "lds_config",
    "load_assignment",
    "object_key",
    "original_ip_detection_extensions",
    "path_separated_prefix",
    "payload_in_metadata",
    "per_connection_buffer_limit_bytes",
    "port_value",
    "request_body_buffer_limit",
    "requirement_map",
    "response_headers_to_add",
    "retry_on",
    "route_config",
    "route_config_name",
    "scoped_routes",
    "socket_address",
    "stat_prefix",
    "static_resources",
    "stream_idle_timeout",
    "tls_context",
    "traffic_direction",
    "transport_socket",
    "typed_config",
    "typed_extension_protocol_options",
    "upgrade_configs",
    "upgrade_type",
    "use_remote_address",
    "weighted_clusters",
    "xff_num_trusted_hops",
];
/// The keys within these are the user's own words.
const FREE_FORM: [&str; 7] = [
    "context_extensions",
    "filter_metadata",
    "json_format",
    "layered_runtime",
    "metadata",
    "typed_json_format",
    "value",
];

/// YAML or JSON, in the one spelling that the rest of this program reads.
pub fn read(path: &Path) -> Result<Value> {
    let options = serde_saphyr::options! { strict_booleans: true };
    let read = serde_saphyr::from_str_with_options(&read_text(path)?, options);
    let mut bootstrap: Value =
        read.with_context(|| format!("{} is neither YAML nor JSON", path.display()))?;
    ensure!(bootstrap.is_object(), "{}: expected an Envoy configuration", path.display());
    respell(&mut bootstrap);
    Ok(bootstrap)
}

/// Envoy also takes `filterChains` for `filter_chains`. A check that missed it would pass what is unsafe.
fn respell(json: &mut Value) {
    json.as_array_mut().into_iter().flatten().for_each(respell);
    let Some(fields) = json.as_object_mut() else { return };
    for (key, mut value) in std::mem::take(fields) {
        let is_same = |name: &&str| name.replace('_', "").eq_ignore_ascii_case(&key);
        let name = LISTS
            .into_iter()
            .chain(FIELDS)
            .chain(FREE_FORM)
            .find(is_same)
            .map_or(key.clone(), String::from);
        if LISTS.contains(&&*name) && value.is_object() || name == "domains" && value.is_string() {
            value = vec![value].into();
        }
        if !FREE_FORM.contains(&&*name) {
            respell(&mut value);
        }
        fields.insert(name, value);
    }
}
