//! Header lists. Names are lower case, as Envoy gives them; values are any bytes.

use std::{fmt, ops::Range};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::Bytes;

/// Where one header's name and value lie.
pub type Place = [Range<usize>; 2];

/// All names and values share one buffer, so that reading a request allocates nothing for each.
#[derive(Clone, Default)]
pub struct Headers {
    buffer: Vec<u8>,
    places: Vec<Place>,
}

impl Headers {
    pub fn within(buffer: Vec<u8>, places: Vec<Place>) -> Self {
        Self { buffer, places }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &[u8])> {
        let buffer = &self.buffer;
        self.places.iter().map(|[name, value]| (text_at(buffer, name), bytes_at(buffer, value)))
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.all(name).next()
    }

    pub fn all<'h>(&'h self, name: &str) -> impl Iterator<Item = &'h [u8]> {
        let named = self.places.iter().filter(move |place| is_named(&self.buffer, place, name));
        named.map(|[_, value]| bytes_at(&self.buffer, value))
    }

    /// As [`Self::all`], and also under names with `_` for `-`, which CGI, WSGI and Rack take for
    /// the same header. Each value comes with whether its name was exact.
    pub fn alike<'h>(&'h self, name: &str) -> impl Iterator<Item = (bool, &'h [u8])> {
        let named = self.places.iter().filter(move |place| is_alike(&self.buffer, place, name));
        named.map(move |place| {
            (is_named(&self.buffer, place, name), bytes_at(&self.buffer, &place[1]))
        })
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get(name)?).ok()
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.trim().parse().ok()
    }

    /// The members of a comma-separated header, over all of its lines.
    pub fn members(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.all(name).flat_map(|line| split_unquoted(line, b','))
    }

    /// `content-type` in lower case, without its parameters.
    pub fn media_type(&self) -> String {
        let value = self.text("content-type").unwrap_or_default();
        value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
    }

    pub fn is_json(&self) -> bool {
        let media_type = self.media_type();
        media_type == "application/json" || media_type.ends_with("+json")
    }

    pub fn add(&mut self, name: impl AsRef<str>, value: impl AsRef<[u8]>) {
        let place = [name.as_ref().as_bytes(), value.as_ref()].map(|bytes| {
            self.buffer.extend_from_slice(bytes);
            self.buffer.len() - bytes.len()..self.buffer.len()
        });
        self.places.push(place);
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.remove(name);
        self.add(name, value);
    }

    pub fn remove(&mut self, name: &str) {
        self.places.retain(|place| !is_named(&self.buffer, place, name));
    }

    /// Removes what [`Self::alike`] finds.
    pub fn remove_alike(&mut self, name: &str) {
        self.places.retain(|place| !is_alike(&self.buffer, place, name));
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.places.retain(|[name, _]| keep(text_at(&self.buffer, name)));
    }

    pub fn append(&mut self, other: &Self) {
        other.iter().for_each(|(name, value)| self.add(name, value));
    }
}

/// Lines of one name keep their order. Callers share this, as each use of `sort_by` adds 6 KB to
/// the Wasm module.
pub fn sort_by_name(lines: &mut [(&str, &[u8])]) {
    lines.sort_by_key(|(name, _)| *name);
}

fn bytes_at<'b>(buffer: &'b [u8], range: &Range<usize>) -> &'b [u8] {
    buffer.get(range.clone()).unwrap_or_default()
}

fn text_at<'b>(buffer: &'b [u8], range: &Range<usize>) -> &'b str {
    str::from_utf8(bytes_at(buffer, range)).unwrap_or_default()
}

fn is_named(buffer: &[u8], [name, _]: &Place, wanted: &str) -> bool {
    name.len() == wanted.len() && bytes_at(buffer, name) == wanted.as_bytes()
}

fn is_alike(buffer: &[u8], [name, _]: &Place, wanted: &str) -> bool {
    let dashed = |&byte: &u8| if byte == b'_' { b'-' } else { byte };
    name.len() == wanted.len()
        && bytes_at(buffer, name).iter().map(dashed).eq(wanted.as_bytes().iter().map(dashed))
}

/// The pieces between separators that are not within quotes, trimmed, and none empty.
pub fn split_unquoted(line: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut quoted, mut escaped) = (false, false);
    let pieces = line.split(move |&byte| {
        quoted ^= byte == b'"' && !escaped;
        escaped = quoted && byte == b'\\' && !escaped;
        byte == separator && !quoted
    });
    pieces.map(<[u8]>::trim_ascii).filter(|piece| !piece.is_empty())
}

impl<N: AsRef<str>, V: AsRef<[u8]>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut headers = Self::within(Vec::with_capacity(256), Vec::with_capacity(8));
        pairs.into_iter().for_each(|(name, value)| headers.add(name, value));
        headers
    }
}

impl PartialEq for Headers {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Headers {}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.iter().map(|(name, value)| (name, String::from_utf8_lossy(value)));
        f.debug_map().entries(entries).finish()
    }
}

impl Serialize for Headers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(|(name, value)| (name, Bytes::new(value))))
    }
}

impl<'de> Deserialize<'de> for Headers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<(&str, &Bytes)>::deserialize(deserializer).map(Self::from_iter)
    }
}
