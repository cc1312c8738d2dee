//! The `meta` view of a JSON document: a few chosen fields.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use crate::{
    config::Pointer,
    http::{Answer, Headers, Request},
};

/// Turns a request for the meta view into one for the whole, plain document. `None` if it does
/// not ask for that view.
pub fn request_for_detail(request: &Request) -> Option<Headers> {
    let (asked, others): (Vec<_>, Vec<_>) =
        request.raw_query().split(|&byte| byte == b'&').partition(|field| *field == b"view=meta");
    asked.first()?;
    let mut target = request.raw_path().to_vec();
    if !others.is_empty() {
        target.push(b'?');
        target.extend(others.join(&b'&'));
    }
    let mut headers = request.headers.clone();
    headers.set(":path", target);
    headers.retain(|name| !matches!(name, "accept-encoding" | "range") && !name.starts_with("if-"));
    Some(headers)
}

/// `None` if the answer is not a JSON document.
pub fn view(detail: &Answer, fields: &[Pointer]) -> Option<Answer> {
    let document = serde_json::from_slice(&detail.body).ok()?;
    let paths: Vec<_> = fields.iter().map(Pointer::steps).collect();
    let body = pick(document, &paths).unwrap_or_else(|| "{}".to_owned());
    let mut view = Answer::new(detail.status, detail.headers.clone(), Vec::new());
    view.replace_body(body.into_bytes());
    Some(view)
}

/// Values are copied as they were written, so no number is rounded.
fn pick(value: &RawValue, paths: &[&[String]]) -> Option<String> {
    if paths.iter().any(|path| path.is_empty()) {
        return Some(value.get().to_owned());
    }
    let below = |step: &str, value: &RawValue| {
        let split = paths.iter().filter_map(|path| path.split_first());
        let deeper: Vec<_> =
            split.filter(|(first, _)| *first == step).map(|(_, rest)| rest).collect();
        if deeper.is_empty() { None } else { pick(value, &deeper) }
    };
    let (open, picked, close): (_, Vec<String>, _) = if value.get().starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
        let picked = items.iter().enumerate().filter_map(|(i, item)| below(&i.to_string(), item));
        ("[", picked.collect(), "]")
    } else {
        let members: BTreeMap<String, &RawValue> = serde_json::from_str(value.get()).ok()?;
        let picked = members.iter().filter_map(|(name, value)| {
            let value = below(name, value)?;
            Some(format!("{}:{value}", serde_json::to_string(name).ok()?))
        });
        ("{", picked.collect(), "}")
    };
    (!picked.is_empty()).then(|| [open, &picked.join(","), close].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_view_leaves_out_what_is_absent_or_under_a_null() {
        let body = br#"{"id": 9007199254740993, "a": {"b": 1.10, "c": 2}, "n": null, "l": [5, 6]}"#;
        let fields = ["/id", "/a/b", "/n/x", "/gone", "/l/1"].map(|text| text.parse().unwrap());
        let meta = view(&Answer::new(200, Headers::default(), body.to_vec()), &fields).unwrap();
        assert_eq!(meta.body, br#"{"a":{"b":1.10},"id":9007199254740993,"l":[6]}"#);
    }
}
