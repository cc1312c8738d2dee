//! Reads a header map in place. The SDK would copy each name and value out of it, and panics on a
//! map that Envoy no longer has.

#![expect(unsafe_code, reason = "an import from the host")]

use proxy_wasm::types::MapType;
use weir_core::http::{Headers, Place};

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    fn proxy_get_header_map_pairs(map: u32, start: *mut *mut u8, length: *mut usize) -> u32;
}

pub fn read(map: MapType) -> Headers {
    let (mut start, mut length) = (std::ptr::null_mut(), 0);
    // SAFETY: the host writes a pointer and a length, of bytes that it got from the SDK's `malloc`.
    // That allocates a boxed slice, and leaves it to us.
    let pairs = unsafe {
        proxy_get_header_map_pairs(map as u32, &raw mut start, &raw mut length);
        if start.is_null() { Vec::new() } else { Vec::from_raw_parts(start, length, length) }
    };
    let places = places(&pairs).unwrap_or_default();
    Headers::within(pairs, places)
}

/// A map is a count, the lengths of each name and value, and then each of those with a NUL.
fn places(pairs: &[u8]) -> Option<Vec<Place>> {
    let number = |bytes: &[u8; 4]| u32::from_le_bytes(*bytes) as usize;
    let (count, lengths) = pairs.as_chunks().0.split_first()?;
    let lengths = lengths.as_chunks::<2>().0.get(..number(count))?;
    let mut next = size_of_val(count) + size_of_val(lengths);
    let mut range = |length: &[u8; 4]| {
        let range = next..next + number(length);
        next = range.end + 1;
        range
    };
    Some(lengths.iter().map(|[name, value]| [range(name), range(value)]).collect())
}
