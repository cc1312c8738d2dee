//! Splits `multipart/form-data` into its parts, so that the boundary does not count.

use memchr::memmem;

#[derive(Debug, PartialEq, Eq)]
pub struct Part<'b> {
    pub name: &'b [u8],
    /// Its header lines, with their names in lower case, sorted.
    pub headers: Vec<Vec<u8>>,
    pub content: &'b [u8],
}

/// `None` if the body is not well-formed.
pub fn parts<'b>(content_type: &[u8], body: &'b [u8]) -> Option<Vec<Part<'b>>> {
    let boundary = parameter(content_type, b"boundary").filter(|text| !text.is_empty())?;
    let delimiter = [b"\r\n--", boundary].concat();
    let finder = memmem::Finder::new(&delimiter);
    // A preamble or an epilogue would be bytes that the application sees and the fingerprint
    // does not, so such a body is left to be compared whole.
    let mut rest = body.strip_prefix(delimiter.get(2..)?)?;
    let mut parts = Vec::new();
    loop {
        if let Some(epilogue) = rest.strip_prefix(b"--") {
            return epilogue.trim_ascii().is_empty().then_some(parts);
        }
        let text = rest.split_off(..finder.find(rest)?)?;
        rest = rest.get(delimiter.len()..)?;
        parts.push(part(text)?);
    }
}

/// `text` starts with the line break that ends the boundary's line.
fn part(text: &[u8]) -> Option<Part<'_>> {
    let (head, content) = text.split_at_checked(memmem::find(text, b"\r\n\r\n")?)?;
    let mut part = Part { name: b"", headers: Vec::new(), content: content.get(4..)? };
    for line in head.strip_prefix(b"\r\n")?.split(|&byte| byte == b'\n') {
        let (name, value) = line.split_at_checked(memchr::memchr(b':', line)?)?;
        let value = value.get(1..)?.trim_ascii();
        if name.eq_ignore_ascii_case(b"content-disposition") {
            part.name = parameter(value, b"name")?;
        }
        part.headers.push([&name.to_ascii_lowercase()[..], b":", value].concat());
    }
    part.headers.sort();
    Some(part)
}

fn parameter<'h>(header: &'h [u8], wanted: &[u8]) -> Option<&'h [u8]> {
    header.split(|&byte| byte == b';').find_map(|piece| {
        let (name, value) = piece.split_at_checked(memchr::memchr(b'=', piece)?)?;
        let value = value.get(1..)?.trim_ascii();
        let unquoted = value.strip_circumfix(b"\"", b"\"");
        name.trim_ascii().eq_ignore_ascii_case(wanted).then_some(unquoted.unwrap_or(value))
    })
}
