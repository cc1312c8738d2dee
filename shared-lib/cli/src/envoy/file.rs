//! A user's own Envoy configuration, as JSON whose every field is kept.

use std::{fmt, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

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
const FIELDS: [&str; 51] = [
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
    "cds_config",
    "cluster_header",
    "upstream_http_filters",
    "dynamic_metadata",
    "from_headers",
    "header_name",
    "request_mutations",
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
/// The keys directly within these are names that the user has chosen.
const MAPS: [&str; 7] = [
    "key_values",
    "map",
    "policies",
    "providers",
    "requirement_map",
    "source_codes",
    "typed_per_filter_config",
];
/// So are all the keys within these.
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
    let text = read_text(path)?;
    let read = serde_saphyr::from_str(&text).and_then(|typed: Value| {
        serde_saphyr::with_deserializer_from_str(&text, |it| AsWritten(&typed).deserialize(it))
    });
    let mut bootstrap =
        read.with_context(|| format!("{} is neither YAML nor JSON", path.display()))?;
    ensure!(bootstrap.is_object(), "{}: expected an Envoy configuration", path.display());
    respell(&mut bootstrap);
    Ok(bootstrap)
}

/// Reads again what has been read as this value. To Envoy, `1.10` and `1e3` are text, so a number
/// that would be written back differently becomes text here too.
struct AsWritten<'v>(&'v Value);

impl<'de> DeserializeSeed<'de> for AsWritten<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Value, D::Error> {
        match self.0 {
            Value::Object(_) => source.deserialize_map(self),
            Value::Array(_) => source.deserialize_seq(self),
            Value::Number(number) => String::deserialize(source).map(|text| {
                if text == number.to_string() || text.starts_with("0x") {
                    self.0.clone()
                } else {
                    text.into()
                }
            }),
            other => IgnoredAny::deserialize(source).map(|_| other.clone()),
        }
    }
}

impl<'de> Visitor<'de> for AsWritten<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the same as in the first reading")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let value = source.next_value_seed(AsWritten(&self.0[&key]))?;
            fields.insert(key, value);
        }
        Ok(fields.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = source.next_element_seed(AsWritten(&self.0[items.len()]))? {
            items.push(item);
        }
        Ok(items.into())
    }
}

/// Envoy also takes `filterChains` for `filter_chains`. A check that missed it would pass what is unsafe.
fn respell(json: &mut Value) {
    json.as_array_mut().into_iter().flatten().for_each(respell);
    let Some(fields) = json.as_object_mut() else { return };
    for (key, mut value) in std::mem::take(fields) {
        let is_same =
            |name: &&str| name.contains('_') && name.replace('_', "").eq_ignore_ascii_case(&key);
        let mut known = LISTS.into_iter().chain(FIELDS).chain(MAPS).chain(FREE_FORM);
        let name = known.find(is_same).map_or(key.clone(), String::from);
        if LISTS.contains(&&*name) && value.is_object() || name == "domains" && value.is_string() {
            value = vec![value].into();
        }
        match value.as_object_mut() {
            Some(named) if MAPS.contains(&&*name) => named.values_mut().for_each(respell),
            _ if FREE_FORM.contains(&&*name) => {}
            _ => respell(&mut value),
        }
        fields.insert(name, value);
    }
}
