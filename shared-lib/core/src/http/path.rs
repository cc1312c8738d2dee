//! A request's path, read in each way that an application might read it.

use std::borrow::Cow;

use percent_encoding::percent_decode;

pub type Segments = Vec<Vec<u8>>;

/// A longer path that is ambiguous would take too long to read in every way.
const MAX_AMBIGUOUS_BYTES: usize = 2048;
const MAX_AMBIGUOUS_SEGMENTS: usize = 48;

#[derive(Clone, Debug)]
pub struct Path {
    /// Split at `/` and then unescaped, with nothing else touched.
    literal: Segments,
    /// Empty unless the path is ambiguous. The first has only `;params`, `.` and `..` resolved.
    readings: Vec<Segments>,
    too_long: bool,
}

/// One way to read a path.
#[derive(Clone, Copy)]
struct Dialect {
    separators: Separators,
    strips_parameters: bool,
    dots: Dots,
    /// A URL parser takes `//a/b` for the path `/b` on the host `a`.
    skips_host: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Separators {
    Slash,
    Backslash,
    /// Both, also when they are escaped.
    Escaped,
}

#[derive(Clone, Copy, PartialEq)]
enum Dots {
    Kept,
    /// With `merged`, `//` is one separator, so `..` never removes an empty segment.
    Resolved {
        merged: bool,
        if_escaped: bool,
    },
}

impl Path {
    /// `target` may have a query.
    pub fn of_target(target: &[u8]) -> Self {
        let raw = before(target, b'?');
        let pieces = raw.split(|&byte| byte == b'/').filter(|piece| !piece.is_empty());
        let literal: Segments = pieces.map(|piece| unescape(piece).into()).collect();
        let is_plain = |segment: &Vec<u8>| {
            !matches!(segment.as_slice(), b"." | b"..")
                && !segment.iter().any(|byte| matches!(byte, b'/' | b'\\' | b';' | b'#'))
        };
        if literal.iter().all(is_plain) && !raw.starts_with(b"//") {
            return Self { literal, readings: Vec::new(), too_long: false };
        }

        let unescaped = unescape(raw);
        let separators = unescaped.iter().filter(|byte| matches!(byte, b'/' | b'\\')).count();
        let too_long = raw.len() > MAX_AMBIGUOUS_BYTES || separators > MAX_AMBIGUOUS_SEGMENTS;
        let (mut readings, no_fragment) = (Vec::new(), before(raw, b'#'));
        let dialects = Dialect::that_differ_on(raw, &unescaped);
        for dialect in dialects.take(if too_long { 1 } else { usize::MAX }) {
            for text in [raw].into_iter().chain((no_fragment != raw).then_some(no_fragment)) {
                let reading = dialect.read(text);
                if !readings.contains(&reading) {
                    readings.push(reading);
                }
            }
        }
        Self { literal, readings, too_long }
    }

    pub fn readings(&self) -> impl Iterator<Item = &[Vec<u8>]> {
        let only = self.readings.is_empty().then_some(&self.literal);
        self.readings.iter().chain(only).map(Vec::as_slice)
    }

    pub fn literal(&self) -> &[Vec<u8>] {
        &self.literal
    }

    pub fn is_ambiguous(&self) -> bool {
        self.too_long || self.readings.len() > 1
    }

    /// Whether [`Self::readings`] leaves some out, so that the path may mean anything.
    pub fn is_unreadable(&self) -> bool {
        self.too_long
    }
}

impl Dialect {
    /// Leaves out the choices that make no difference to this path.
    fn that_differ_on(raw: &[u8], unescaped: &[u8]) -> impl Iterator<Item = Self> + use<> {
        const SEPARATORS: [Separators; 3] =
            [Separators::Slash, Separators::Escaped, Separators::Backslash];
        const DOTS: [Dots; 5] = [
            Dots::Resolved { merged: true, if_escaped: true },
            Dots::Resolved { merged: true, if_escaped: false },
            Dots::Resolved { merged: false, if_escaped: true },
            Dots::Resolved { merged: false, if_escaped: false },
            Dots::Kept,
        ];
        let choices = |matters: bool| if matters { usize::MAX } else { 1 };
        let has_dots = unescaped.windows(2).any(|pair| matches!(pair, [b'/' | b'\\', b'.']));
        let separators = if raw.contains(&b'\\') { 3 } else { 2 };
        let (dots, parameters) = (choices(has_dots), choices(unescaped.contains(&b';')));
        let hosts = choices(matches!(raw, [b'/', b'/' | b'\\', ..]));
        [false, true].into_iter().take(hosts).flat_map(move |skips_host| {
            SEPARATORS.into_iter().take(separators).flat_map(move |separators| {
                [true, false].into_iter().take(parameters).flat_map(move |strips_parameters| {
                    let dialect =
                        move |dots| Self { separators, strips_parameters, dots, skips_host };
                    DOTS.into_iter().take(dots).map(dialect)
                })
            })
        })
    }

    fn read(self, raw: &[u8]) -> Segments {
        let unescapes_first = self.separators == Separators::Escaped;
        let text = if unescapes_first { unescape(raw) } else { raw.into() };
        let separates =
            |byte: &u8| *byte == b'/' || *byte == b'\\' && self.separators != Separators::Slash;
        let mut pieces = text.split(separates);
        if self.skips_host {
            pieces.find(|piece| !piece.is_empty());
        }

        let mut segments = Segments::new();
        for piece in pieces {
            let piece = if self.strips_parameters { before(piece, b';') } else { piece };
            let name = if unescapes_first { piece.into() } else { unescape(piece) };
            let name = &*name;
            match (self.dots, name) {
                (Dots::Resolved { merged: true, .. }, b"") => {}
                (Dots::Resolved { if_escaped, .. }, b"." | b"..")
                    if if_escaped || piece.starts_with(name) =>
                {
                    segments.pop_if(|_| name == b"..");
                }
                _ => segments.push(name.to_vec()),
            }
        }
        segments.retain(|segment| !segment.is_empty());
        segments
    }
}

fn unescape(bytes: &[u8]) -> Cow<'_, [u8]> {
    percent_decode(bytes).into()
}

fn before(bytes: &[u8], separator: u8) -> &[u8] {
    bytes.split(|&byte| byte == separator).next().unwrap_or_default()
}
