//! The `weir` library behind a C ABI. `weir.h` is made from these comments, and states the rules
//! for memory, text and threads that every function here relies on.

#![expect(unsafe_code, reason = "C hands over raw pointers")]
#![expect(clippy::missing_safety_doc, reason = "the rules are the same for all, and head weir.h")]

pub mod bloom;
pub mod error;
pub mod handle;
pub mod messages;
mod pointers;

#[cfg(test)]
#[test]
fn the_checked_in_header_is_what_cbindgen_writes() {
    let directory = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(directory.join("cbindgen.toml")).unwrap();
    let builder =
        cbindgen::Builder::new().with_config(config).with_src(directory.join("src/lib.rs"));
    let was_stale = builder.generate().unwrap().write_to_file(directory.join("weir.h"));
    assert!(!was_stale, "weir.h was out of date, and has been written again");
}
