//! Packets and WebSocket frames, written here anew so that the filter's codec is not its own judge.

pub const UPGRADE: &[u8] = b"GET /mqtt HTTP/1.1\r\nUpgrade: websocket\r\n\r\n";
pub const UPGRADED: &[u8] = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n";
pub const PING_FRAME: u8 = 0x89;
pub const PONG_FRAME: u8 = 0x8a;

/// Its body must be under 128 bytes.
pub fn packet(first: u8, body: &[u8]) -> Vec<u8> {
    [&[first, body.len().try_into().unwrap()], body].concat()
}

pub fn text(text: &str) -> Vec<u8> {
    [&[0, text.len() as u8], text.as_bytes()].concat()
}

/// Takes the first packet, once it is whole.
pub fn take_packet(bytes: &mut Vec<u8>) -> Option<Vec<u8>> {
    let length = 2 + usize::from(*bytes.get(1)?);
    (bytes.len() >= length).then(|| bytes.drain(..length).collect())
}

/// Its payload must be under 126 bytes.
pub fn frame(first: u8, payload: &[u8], mask: Option<[u8; 4]>) -> Vec<u8> {
    let second = payload.len() as u8 | mask.map_or(0, |_| 0x80);
    let masked =
        payload.iter().zip(mask.unwrap_or_default().into_iter().cycle()).map(|(a, b)| a ^ b);
    [first, second].into_iter().chain(mask.into_iter().flatten()).chain(masked).collect()
}

/// Takes the first frame, once it is whole. Gives its first byte and its payload.
pub fn take_frame(bytes: &mut Vec<u8>, is_masked: bool) -> Option<(u8, Vec<u8>)> {
    let [first, second] = *bytes.first_chunk()?;
    assert_eq!(second > 0x7f, is_masked, "only a client's frames are masked");
    let (length, at) = match second & 0x7f {
        126 => (u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?).into(), 4),
        short => (usize::from(short), 2),
    };
    let (mask, at) =
        if is_masked { (*bytes.get(at..)?.first_chunk()?, at + 4) } else { ([0; 4], at) };
    let payload = bytes
        .get(at..at + length)?
        .iter()
        .zip(mask.into_iter().cycle())
        .map(|(a, b)| a ^ b)
        .collect();
    bytes.drain(..at + length);
    Some((first, payload))
}

/// Takes as much of `awaited` as has come. Says whether that was the last of it.
pub fn take_awaited(awaited: &mut &[u8], bytes: &mut Vec<u8>) -> bool {
    let count = awaited.len().min(bytes.len());
    assert_eq!(bytes.drain(..count).as_slice(), &awaited[..count], "the upgrade was changed");
    *awaited = &awaited[count..];
    count > 0 && awaited.is_empty()
}
