//! Searches configuration for a field that may be in many places, or in an extension of any type.

use serde_json::Value;

/// The values of every field with this name, at any depth.
pub fn find_fields<'v>(json: &'v Value, name: &str) -> Vec<&'v Value> {
    let members = json.as_object().into_iter().flat_map(|members| members.values());
    let children = members.chain(json.as_array().into_iter().flatten());
    json.get(name).into_iter().chain(children.flat_map(|child| find_fields(child, name))).collect()
}

pub fn has_field(json: &Value, name: &str) -> bool {
    !find_fields(json, name).is_empty()
}

/// The items of a field that is a list, or none if it is absent.
pub fn items_mut<'v>(
    json: &'v mut Value,
    name: &str,
) -> impl Iterator<Item = &'v mut Value> + use<'v> {
    json.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Of a route configuration.
pub fn each_route(routes: &mut Value) -> impl Iterator<Item = &mut Value> {
    items_mut(routes, "virtual_hosts").flat_map(|host| items_mut(host, "routes"))
}
