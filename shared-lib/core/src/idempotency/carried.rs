//! What a detached request takes along, so that the detach listener routes it as the first listener
//! would have. `restore.lua`, which `weir render` writes into that listener, reads it back.

use std::fmt::Write;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use serde_json::Value;

use crate::http::Headers;

/// The VM's environment variable in which `weir render` says what the detach cluster leads to.
pub const TARGET_VARIABLE: &str = "WEIR_DETACH";
/// A listener with the routes, which restores what is carried.
pub const TARGET_LISTENER: &str = "listener";
/// Such a listener, whose routes are known to use no fact of a TLS connection.
pub const TARGET_CHECKED_LISTENER: &str = "checked-listener";
/// The application itself, as in a sidecar.
pub const TARGET_APPLICATION: &str = "application";

/// Holds [`encode`]'s text.
pub const HEADER: &str = "x-weir-carried";
/// Holds the client's address, as the first listener trusted it.
pub const ADDRESS_HEADER: &str = "x-weir-address";

/// `bound.lua` ends an answer with this if it had no room for the rest.
pub const CUT_OFF: &[u8] = b"\0weir: this answer was cut off\0";
/// It never cuts one this small, nor one that the rule would store.
pub const ALWAYS_DELIVERED_BYTES: usize = 1 << 20;

/// Words with spaces between: a list of the headers' names and values, the metadata, and the
/// rule's `max_answer` if that is more than is always delivered.
/// A word is `[`, `]`, `{`, `}`, `t`, `f`, `n` and a number, or `s` and percent-encoded text.
pub fn encode(headers: &Headers, metadata: &Value, max_answer: usize) -> String {
    let mut words = "[".to_owned();
    for (name, value) in headers.iter() {
        add_text(&mut words, name.as_bytes());
        add_text(&mut words, value);
    }
    words.push_str(" ]");
    add_value(&mut words, metadata);
    if max_answer > ALWAYS_DELIVERED_BYTES {
        add_value(&mut words, &max_answer.into());
    }
    words
}

fn add_text(words: &mut String, bytes: &[u8]) {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    words.push_str(" s");
    words.extend(percent_encode(bytes, ESCAPED));
}

/// Lua has no null, so those are left out.
fn add_value(words: &mut String, value: &Value) {
    match value {
        Value::Null => {}
        Value::Bool(flag) => words.push_str(if *flag { " t" } else { " f" }),
        Value::Number(number) => drop(write!(words, " n{number}")),
        Value::String(text) => add_text(words, text.as_bytes()),
        Value::Array(items) => {
            words.push_str(" [");
            items.iter().for_each(|item| add_value(words, item));
            words.push_str(" ]");
        }
        Value::Object(members) => {
            words.push_str(" {");
            for (name, value) in members.iter().filter(|(_, value)| !value.is_null()) {
                add_text(words, name.as_bytes());
                add_value(words, value);
            }
            words.push_str(" }");
        }
    }
}
