//! The application behind the proxies. It runs whatever reaches it.

use serde_json::json;
use weir_core::http::{Answer, Headers};

use super::history::{Ask, CallId, History, Limited, Time};

/// Its document names its reader, and is not marked `public`.
pub const PRIVATE_ITEM: u8 = 2;

pub fn run(history: &mut History, call: CallId, body: Vec<u8>, now: Time) -> Answer {
    let request = history.calls[call].request.clone();
    let mut headers = Headers::from_iter([("content-type", "application/json")]);
    let (status, document) = match request.ask {
        Ask::Limited(Limited::Guess { is_right: false }) => (401, json!({})),
        Ask::Limited(Limited::Prompt { tokens }) => (200, json!({ "usage": { "tokens": tokens } })),
        Ask::Reading | Ask::Limited(_) => (200, json!({})),
        Ask::Order { payload, .. } => {
            (201, json!({ "order": call, "owner": request.credential, "payload": payload }))
        }
        Ask::PutItem { id } => {
            history.commits.push((id, now));
            (200, json!({}))
        }
        Ask::GetItem { id, backend, .. } => {
            let (version, is_private) = (history.version_at(id, now), id == PRIVATE_ITEM);
            headers.add("cache-control", if is_private { "max-age=600" } else { "public" });
            let owner = if is_private { &request.credential } else { "everybody" };
            let item = json!({
                "id": id, "version": version, "owner": owner, "backend": backend, "detail": "long",
            });
            if version == 0 { (404, json!({})) } else { (200, item) }
        }
    };
    let answer = Answer::new(status, headers, document.to_string().into());
    history.calls[call].runs.push((body, answer.clone()));
    answer
}
