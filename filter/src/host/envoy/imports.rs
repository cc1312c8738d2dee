//! The host's functions that the filter imports itself. All of its unsafe code is here.
//!
//! The host only reads a slice that it is given, and only during the call. So a function that
//! takes nothing but slices and numbers is declared safe.

#![expect(unsafe_code, reason = "imports from the host")]

use std::ptr::{null, null_mut};

use proxy_wasm::types::{BufferType, MapType};

use crate::host::abi::{Result, Status};

const MONOTONIC_CLOCK: u32 = 1;

type Bytes = *const u8;

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    safe fn proxy_done() -> u32;
    safe fn proxy_set_header_map_pairs(map: MapType, pairs: Bytes, _: usize) -> u32;
    safe fn proxy_remove_header_map_value(map: MapType, name: Bytes, _: usize) -> u32;
    safe fn proxy_replace_header_map_value(
        _: MapType,
        _: Bytes,
        _: usize,
        _: Bytes,
        _: usize,
    ) -> u32;
    safe fn proxy_add_header_map_value(_: MapType, _: Bytes, _: usize, _: Bytes, _: usize) -> u32;
    safe fn proxy_set_buffer_bytes(_: BufferType, _: usize, _: usize, _: Bytes, _: usize) -> u32;
    safe fn proxy_set_property(name: Bytes, _: usize, value: Bytes, _: usize) -> u32;
    safe fn proxy_send_local_response(
        status: u32,
        details: Bytes,
        _: usize,
        body: Bytes,
        _: usize,
        pairs: Bytes,
        _: usize,
        grpc_status: i32,
    ) -> u32;

    fn proxy_get_header_map_pairs(map: MapType, _: &mut *mut u8, _: &mut usize) -> u32;
    fn proxy_get_header_map_value(
        _: MapType,
        _: Bytes,
        _: usize,
        _: &mut *mut u8,
        _: &mut usize,
    ) -> u32;
    fn proxy_get_buffer_bytes(
        _: BufferType,
        _: usize,
        _: usize,
        _: &mut *mut u8,
        _: &mut usize,
    ) -> u32;
}

// Envoy offers these to any module, but `wasm32-unknown-unknown` has no bindings for them.
#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    safe fn clock_time_get(clock: u32, precision: u64, nanoseconds: &mut u64) -> u32;
    safe fn environ_sizes_get(count: &mut usize, bytes: &mut usize) -> u32;
    fn environ_get(pointers: *mut *mut u8, buffer: *mut u8) -> u32;
    fn random_get(buffer: *mut u8, length: usize) -> u32;
}

fn check(status: u32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Status(status)) }
}

/// Takes over the bytes that a hostcall returns.
///
/// # Safety
///
/// `call` must leave the pointer null, or set it and the length to a block from the SDK's `malloc`.
/// That allocates a boxed slice (`allocator.rs` in proxy-wasm), which is why its version is pinned.
unsafe fn receive(call: impl FnOnce(&mut *mut u8, &mut usize) -> u32) -> Result<Vec<u8>> {
    let (mut start, mut length) = (null_mut(), 0);
    check(call(&mut start, &mut length))?;
    // SAFETY: see above.
    Ok(if start.is_null() {
        Vec::new()
    } else {
        unsafe { Vec::from_raw_parts(start, length, length) }
    })
}

pub fn done() -> Result<()> {
    check(proxy_done())
}

pub fn map_pairs(map: MapType) -> Result<Vec<u8>> {
    // SAFETY: the host returns a block from `malloc`.
    unsafe { receive(|start, length| proxy_get_header_map_pairs(map, start, length)) }
}

pub fn set_map_pairs(map: MapType, pairs: &[u8]) -> Result<()> {
    check(proxy_set_header_map_pairs(map, pairs.as_ptr(), pairs.len()))
}

pub fn map_value(map: MapType, name: &str) -> Result<Vec<u8>> {
    let (name, size) = (name.as_ptr(), name.len());
    // SAFETY: the host returns a block from `malloc`.
    unsafe { receive(|start, length| proxy_get_header_map_value(map, name, size, start, length)) }
}

pub fn remove_map_value(map: MapType, name: &str) -> Result<()> {
    check(proxy_remove_header_map_value(map, name.as_ptr(), name.len()))
}

pub fn replace_map_value(map: MapType, name: &str, value: &[u8]) -> Result<()> {
    let (name, size) = (name.as_ptr(), name.len());
    check(proxy_replace_header_map_value(map, name, size, value.as_ptr(), value.len()))
}

pub fn add_map_value(map: MapType, name: &str, value: &[u8]) -> Result<()> {
    check(proxy_add_header_map_value(map, name.as_ptr(), name.len(), value.as_ptr(), value.len()))
}

pub fn buffer(buffer: BufferType, offset: usize, max: usize) -> Result<Vec<u8>> {
    // SAFETY: the host returns a block from `malloc`.
    unsafe { receive(|start, length| proxy_get_buffer_bytes(buffer, offset, max, start, length)) }
}

pub fn set_buffer(buffer: BufferType, bytes: &[u8]) -> Result<()> {
    check(proxy_set_buffer_bytes(buffer, 0, i32::MAX as usize, bytes.as_ptr(), bytes.len()))
}

pub fn set_property(name: &str, value: &[u8]) -> Result<()> {
    check(proxy_set_property(name.as_ptr(), name.len(), value.as_ptr(), value.len()))
}

pub fn send_local_response(status: u16, pairs: &[u8], body: &[u8], grpc_status: i32) -> Result<()> {
    check(proxy_send_local_response(
        status.into(),
        null(),
        0,
        body.as_ptr(),
        body.len(),
        pairs.as_ptr(),
        pairs.len(),
        grpc_status,
    ))
}

pub fn monotonic_nanoseconds() -> Result<u64> {
    let mut nanoseconds = 0;
    check(clock_time_get(MONOTONIC_CLOCK, 0, &mut nanoseconds)).map(|()| nanoseconds)
}

pub fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    // SAFETY: the host writes exactly as many bytes as it is told to.
    check(unsafe { random_get(bytes.as_mut_ptr(), bytes.len()) })?;
    Ok(u128::from_le_bytes(bytes))
}

pub fn environment() -> Result<Vec<u8>> {
    let (mut count, mut bytes) = (0, 0);
    check(environ_sizes_get(&mut count, &mut bytes))?;
    let (mut pointers, mut buffer) = (vec![null_mut(); count], vec![0; bytes]);
    // SAFETY: both buffers have the sizes that the host has just asked for.
    check(unsafe { environ_get(pointers.as_mut_ptr(), buffer.as_mut_ptr()) })?;
    Ok(buffer)
}
