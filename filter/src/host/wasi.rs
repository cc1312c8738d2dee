//! The three things that the filter needs from WASI. Envoy offers them to any module, but
//! `wasm32-unknown-unknown` has no bindings for them.

#![expect(unsafe_code, reason = "imports from the host")]

use weir_core::Micros;

const MONOTONIC: u32 = 1;

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn clock_time_get(clock: u32, precision: u64, nanoseconds: *mut u64) -> u32;
    fn environ_get(pointers: *mut *mut u8, buffer: *mut u8) -> u32;
    fn environ_sizes_get(count: *mut usize, bytes: *mut usize) -> u32;
    fn random_get(buffer: *mut u8, length: usize) -> u32;
}

pub fn monotonic_time() -> Micros {
    let mut nanoseconds = 0;
    // SAFETY: the host writes one u64.
    unsafe { clock_time_get(MONOTONIC, 0, &raw mut nanoseconds) };
    nanoseconds / 1000
}

pub fn random() -> Option<u128> {
    let mut bytes = [0; 16];
    // SAFETY: the host writes exactly as many bytes as it is told to.
    let status = unsafe { random_get(bytes.as_mut_ptr(), bytes.len()) };
    (status == 0).then(|| u128::from_le_bytes(bytes))
}

/// One of the `environment_variables` in the VM's config.
pub fn environment_variable(name: &str) -> Option<String> {
    let (mut count, mut bytes) = (0, 0);
    // SAFETY: the host writes two sizes, and then fills buffers of just those sizes.
    let buffer = unsafe {
        environ_sizes_get(&raw mut count, &raw mut bytes);
        let (mut pointers, mut buffer) = (vec![std::ptr::null_mut(); count], vec![0; bytes]);
        environ_get(pointers.as_mut_ptr(), buffer.as_mut_ptr());
        buffer
    };
    let all = String::from_utf8(buffer).ok()?;
    let value = all.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}
