//! The ABI's form of a header map: a count, the length of each name and value, and then each of
//! those with a NUL. The SDK would copy every name and value out of it.

use weir_core::http::Headers;

pub fn decode(pairs: Vec<u8>) -> Option<Headers> {
    let number = |bytes: &[u8; 4]| u32::from_le_bytes(*bytes) as usize;
    let Some((count, lengths)) = pairs.as_chunks().0.split_first() else {
        return Some(Headers::default());
    };
    let lengths = lengths.as_chunks::<2>().0.get(..number(count))?;
    let mut next = size_of_val(count) + size_of_val(lengths);
    let mut range = |length: &[u8; 4]| {
        let range = next..next + number(length);
        next = range.end + 1;
        range
    };
    let places = lengths.iter().map(|[name, value]| [range(name), range(value)]).collect();
    Some(Headers::within(pairs, places))
}

pub fn encode(headers: &Headers) -> Vec<u8> {
    let parts = || headers.iter().flat_map(|(name, value)| [name.as_bytes(), value]);
    let mut pairs = Vec::with_capacity(512);
    pairs.extend((headers.iter().len() as u32).to_le_bytes());
    parts().for_each(|part| pairs.extend((part.len() as u32).to_le_bytes()));
    for part in parts() {
        pairs.extend_from_slice(part);
        pairs.push(0);
    }
    pairs
}
