//! Reduces a request body to what it means.

use std::borrow::Cow;

use super::json;
use crate::{
    config::Pointer,
    digest::{Digest, Hasher},
    http::{Field, Request, form_fields, grpc, multipart, protobuf},
};

/// A body in the form that is hashed.
#[derive(Debug, PartialEq, Eq)]
pub struct Canonical<'b> {
    /// How the body was read. Equal bytes of different kinds are different bodies.
    pub kind: Cow<'static, str>,
    pub bytes: Cow<'b, [u8]>,
    /// The value of each field that was asked for; `None` if it is absent, null or empty.
    pub fields: Vec<Option<Vec<u8>>>,
}

impl<'b> Canonical<'b> {
    /// JSON, forms, multipart and protobuf are read by meaning. Anything else, and anything that
    /// does not parse, is taken by its bytes.
    pub fn of(request: &Request, body: &'b [u8], ignore: &[Pointer], fields: &[Pointer]) -> Self {
        let media_type = request.headers.media_type();
        let json = || Self::json(body, ignore, fields);
        let parsed = match media_type.as_str() {
            _ if request.is_grpc() => grpc::first_message(body)
                .and_then(|message| Self::protobuf(message, ignore, fields)),
            "application/protobuf" | "application/x-protobuf" => {
                Self::protobuf(body, ignore, fields)
            }
            // `curl -d` and many small devices send JSON under this type.
            "application/x-www-form-urlencoded" if body.trim_ascii().starts_with(b"{") => json(),
            "application/x-www-form-urlencoded" => {
                Some(Self::named("form", form_fields(body).collect(), ignore, fields))
            }
            "multipart/form-data" => Self::multipart(request, body, ignore, fields),
            _ if media_type.is_empty() || request.headers.is_json() => json(),
            _ => None,
        };
        parsed.unwrap_or_else(|| Self {
            kind: format!("bytes {media_type}").into(),
            bytes: body.into(),
            fields: vec![None; fields.len()],
        })
    }

    pub fn json(body: &[u8], ignore: &[Pointer], fields: &[Pointer]) -> Option<Self> {
        let (bytes, values) = json::canonical(body, ignore, fields)?;
        let fields = values.into_iter().map(|value| (!json::is_blank(&value)).then_some(value));
        Some(Self { kind: "json".into(), bytes: bytes.into(), fields: fields.collect() })
    }

    pub fn add_to(&self, hasher: Hasher) -> Hasher {
        hasher.part(&*self.kind).part(&self.bytes)
    }

    fn protobuf(message: &'b [u8], ignore: &[Pointer], fields: &[Pointer]) -> Option<Self> {
        let ignored: Vec<_> = ignore.iter().map(Pointer::field_numbers).collect();
        let bytes = match ignore {
            [] => message.into(),
            _ => protobuf::without(message, &ignored)?.into(),
        };
        let value = |pointer: &Pointer| match protobuf::find(message, pointer.field_numbers())? {
            protobuf::Value::Varint(number) => Some(number.to_le_bytes().to_vec()),
            protobuf::Value::Bytes([]) => None,
            protobuf::Value::Fixed(bytes) | protobuf::Value::Bytes(bytes) => Some(bytes.to_vec()),
        };
        Some(Self { kind: "protobuf".into(), bytes, fields: fields.iter().map(value).collect() })
    }

    fn multipart(
        request: &Request,
        body: &[u8],
        ignore: &[Pointer],
        fields: &[Pointer],
    ) -> Option<Self> {
        let parts = multipart::parts(request.headers.get("content-type")?, body)?;
        let field = |part: &multipart::Part| {
            let digest = || Hasher::new("part").list(&part.headers).part(part.content).finish();
            // An empty part is blank as a key. Any other is compared with its headers.
            let (name, Digest(value)) = (part.name.to_vec(), digest());
            let blank = part.content.is_empty() && fields.iter().any(|field| names(field, &name));
            (name, if blank { Vec::new() } else { value.to_vec() })
        };
        Some(Self::named("multipart", parts.iter().map(field).collect(), ignore, fields))
    }

    fn named(
        kind: &'static str,
        mut all: Vec<Field>,
        ignore: &[Pointer],
        wanted: &[Pointer],
    ) -> Self {
        sort_fields(&mut all);
        let value = |pointer: &Pointer| {
            let named =
                all.iter().filter(|(name, value)| names(pointer, name) && !value.is_empty());
            let values: Vec<_> = named.map(|(_, value)| value).collect();
            (!values.is_empty()).then(|| Hasher::new("values").list(values).finish().0.to_vec())
        };
        let kept = all.iter().filter(|(name, _)| !ignore.iter().any(|field| names(field, name)));
        let digest = Hasher::new("fields").list(kept.flat_map(|(name, value)| [name, value]));
        let bytes = digest.finish().0.to_vec().into();
        Self { kind: kind.into(), bytes, fields: wanted.iter().map(value).collect() }
    }
}

/// Fields of different names may come in any order. Those of one name are a list, and so are all
/// those below one `name[]`: their order says which of its items each belongs to.
pub(super) fn sort_fields(fields: &mut [Field]) {
    let list_in = |name: &[u8]| Some(name.get(..memchr::memmem::find(name, b"[]")? + 1)?.to_vec());
    let mut lists: Vec<_> = fields.iter().filter_map(|(name, _)| list_in(name)).collect();
    if lists.is_empty() {
        return fields.sort_by(|a, b| a.0.cmp(&b.0));
    }
    lists.sort();
    lists.dedup();
    let is_list = |start: &&[u8]| lists.binary_search_by(|list| list.as_slice().cmp(start)).is_ok();
    fields.sort_by_cached_key(|(name, _)| {
        let starts = memchr::memchr_iter(b'[', name).take(json::MAX_DEPTH);
        let list = starts.filter_map(|at| name.get(..=at)).find(is_list);
        list.map_or_else(|| name.clone(), |start| [start, b"]"].concat())
    });
}

fn names(pointer: &Pointer, name: &[u8]) -> bool {
    matches!(pointer.steps(), [only] if only.as_bytes() == name)
}
