//! In Envoy, a filter that does nothing. In Node, two ways to fingerprint a JSON document.

#![cfg(target_arch = "wasm32")]
#![expect(unsafe_code, reason = "Node finds the functions by their unmangled names")]

use std::{cell::RefCell, hint::black_box};

use proxy_wasm::traits::{Context, HttpContext};
use weir_core::{digest::Hasher, idempotency::Canonical};

struct Empty;

impl Context for Empty {}
impl HttpContext for Empty {}

proxy_wasm::main! {{
    proxy_wasm::set_http_context(|_, _| Box::new(Empty));
}}

thread_local!(static DOCUMENT: RefCell<Vec<u8>> = RefCell::default());

/// Where the host is to write the document.
#[unsafe(no_mangle)]
extern "C" fn document(length: usize) -> *mut u8 {
    DOCUMENT.with_borrow_mut(|document| {
        document.resize(length, 0);
        document.as_mut_ptr()
    })
}

#[unsafe(no_mangle)]
extern "C" fn canonical() -> u64 {
    fingerprint(|json, hasher| Canonical::json(json, &[], &[]).unwrap().add_to(hasher))
}

#[unsafe(no_mangle)]
extern "C" fn through_value() -> u64 {
    fingerprint(|json, hasher| {
        let value: serde_json::Value = serde_json::from_slice(json).unwrap();
        hasher.part(serde_json::to_vec(&value).unwrap())
    })
}

/// The floor under both.
#[unsafe(no_mangle)]
extern "C" fn hash_only() -> u64 {
    fingerprint(|json, hasher| hasher.part(json))
}

fn fingerprint(add: impl Fn(&[u8], Hasher) -> Hasher) -> u64 {
    DOCUMENT.with_borrow(|json| add(black_box(json), Hasher::new("bench")).finish().number())
}
