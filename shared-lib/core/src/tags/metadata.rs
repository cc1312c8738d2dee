//! Reads Envoy's dynamic metadata, an `envoy.config.core.v3.Metadata` message.
//!
//! Envoy would also give one value by its path, but with no type: a number whose bytes happen to be
//! printable would pass for text.

use serde_json::{Map, Value};

use crate::http::protobuf::{self, Value as Field};

/// Where `jwt_authn` writes what it verified.
pub const JWT_NAMESPACE: &str = "envoy.filters.http.jwt_authn";

/// Deeper values read as null.
const MAX_DEPTH: usize = 32;

/// The value at a namespace and the keys within it. An empty path gives every namespace.
pub fn find(metadata: &[u8], path: &[&str]) -> Option<Value> {
    let Some((namespace, keys)) = path.split_first() else {
        let namespaces = entries(metadata).map(|(name, fields)| (text(name), object(fields, 0)));
        return Some(object_of(namespaces));
    };
    let fields = entry(metadata, namespace)?;
    let Some((last, parents)) = keys.split_last() else { return Some(object(fields, 0)) };
    let fields = parents.iter().try_fold(fields, |fields, key| bytes(entry(fields, key)?, 5))?;
    Some(value(entry(fields, last)?, 0))
}

/// Of the map in field 1, which `Metadata` and `Struct` both have.
fn entries(message: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let part = |entry, number| bytes(entry, number).unwrap_or_default();
    repeated(message, 1).map(move |entry| (part(entry, 1), part(entry, 2)))
}

fn entry<'m>(message: &'m [u8], key: &str) -> Option<&'m [u8]> {
    entries(message).find_map(|(name, value)| (name == key.as_bytes()).then_some(value))
}

fn repeated(message: &[u8], number: u64) -> impl Iterator<Item = &[u8]> {
    protobuf::each_field(message).filter_map(move |field| match field.value {
        Field::Bytes(bytes) if field.number == number => Some(bytes),
        _ => None,
    })
}

fn bytes(message: &[u8], number: u64) -> Option<&[u8]> {
    repeated(message, number).next()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn object(fields: &[u8], depth: usize) -> Value {
    object_of(entries(fields).map(|(name, it)| (text(name), value(it, depth + 1))))
}

/// Not `collect`, which would add a sort of its own to the Wasm module.
fn object_of(members: impl Iterator<Item = (String, Value)>) -> Value {
    let mut object = Map::new();
    object.extend(members);
    Value::Object(object)
}

/// Of a `google.protobuf.Value`.
fn value(message: &[u8], depth: usize) -> Value {
    let kind = protobuf::each_field(message).next().filter(|_| depth < MAX_DEPTH);
    match kind.map(|field| (field.number, field.value)) {
        Some((2, Field::Fixed(bytes))) => bytes.try_into().map(f64::from_le_bytes).ok().into(),
        // Replacing bad bytes would make different values equal.
        Some((3, Field::Bytes(bytes))) => str::from_utf8(bytes).ok().into(),
        Some((4, Field::Varint(flag))) => (flag != 0).into(),
        Some((5, Field::Bytes(fields))) => object(fields, depth),
        Some((6, Field::Bytes(list))) => repeated(list, 1).map(|it| value(it, depth + 1)).collect(),
        _ => Value::Null,
    }
}
