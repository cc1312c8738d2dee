//! Request paths, and the patterns that match them.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use serde::Deserialize;

type Segments = Vec<Vec<u8>>;

/// A path, read in each way that an application might read it.
#[derive(Clone, Debug)]
pub struct Path {
    /// Split at `/` and then unescaped, with nothing else touched.
    literal: Segments,
    /// Also with `%2F` and `\` as separators, without `;params`, and with `.` and `..` resolved.
    /// `None` where that changes nothing.
    normal: Option<Segments>,
}

impl Path {
    /// `target` may have a query.
    pub fn of_target(target: &[u8]) -> Self {
        let raw = target.split(|&byte| byte == b'?').next().unwrap_or_default();
        let pieces = raw.split(|&byte| byte == b'/').filter(|piece| !piece.is_empty());
        let literal: Segments =
            pieces.map(|piece| Cow::from(percent_decode(piece)).into()).collect();
        let is_plain = |segment: &Vec<u8>| {
            !matches!(segment.as_slice(), b"." | b"..")
                && !segment.iter().any(|byte| matches!(byte, b'/' | b'\\' | b';'))
        };
        let normal = (!literal.iter().all(is_plain)).then(|| normalise(&literal));
        Self { literal, normal }
    }

    /// The normal form first. A rule applies if it matches either, so neither slips past it.
    pub fn readings(&self) -> impl Iterator<Item = &[Vec<u8>]> {
        self.normal.iter().chain([&self.literal]).map(Vec::as_slice)
    }

    pub fn literal(&self) -> &[Vec<u8>] {
        &self.literal
    }

    pub fn is_ambiguous(&self) -> bool {
        self.normal.is_some()
    }
}

fn normalise(literal: &Segments) -> Segments {
    let mut normal = Segments::new();
    for piece in literal.iter().flat_map(|piece| piece.split(|byte| matches!(byte, b'/' | b'\\'))) {
        match piece.split(|&byte| byte == b';').next().unwrap_or_default() {
            b"" | b"." => {}
            b".." => drop(normal.pop()),
            name => normal.push(name.to_vec()),
        }
    }
    normal
}

/// A path such as `/items/{id}`. `*` and `{name}` stand for one segment, and a final `**` for any
/// number of them, or none.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "String"))]
#[serde(try_from = "String")]
pub struct Pattern {
    parts: Vec<Part>,
    open_ended: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Exact(Vec<u8>),
    Any,
    Parameter(String),
}

impl Pattern {
    pub fn matches(&self, segments: &[Vec<u8>]) -> bool {
        (self.open_ended || segments.len() == self.parts.len()) && self.begins(segments)
    }

    /// Whether the path matches, or lies below one that does.
    pub fn begins(&self, segments: &[Vec<u8>]) -> bool {
        segments.len() >= self.parts.len()
            && self.parts.iter().zip(segments).all(|(part, segment)| match part {
                Part::Exact(exact) => exact == segment,
                Part::Any | Part::Parameter(_) => true,
            })
    }

    /// Each parameter's place among the segments, and its name.
    pub fn parameters(&self) -> impl Iterator<Item = (usize, &str)> {
        self.parts.iter().enumerate().filter_map(|(place, part)| match part {
            Part::Parameter(name) => Some((place, name.as_str())),
            _ => None,
        })
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !text.starts_with('/') || text.contains(['?', '#']) {
            return Err(format!("expected a path such as \"/items/{{id}}\", found {text:?}"));
        }
        let mut pieces: Vec<&str> = text.split('/').filter(|piece| !piece.is_empty()).collect();
        let open_ended = pieces.pop_if(|last| *last == "**").is_some();
        let part = |piece: &str| match piece.strip_prefix('{').and_then(|p| p.strip_suffix('}')) {
            Some(name) if !name.is_empty() => Ok(Part::Parameter(name.to_owned())),
            _ if piece == "*" => Ok(Part::Any),
            _ if piece.contains(['*', '{', '}']) => Err(format!(
                "expected `*` and `{{name}}` as whole segments and `**` only last, found {text:?}"
            )),
            _ => Ok(Part::Exact(percent_decode(piece.as_bytes()).collect())),
        };
        Ok(Self { parts: pieces.into_iter().map(part).collect::<Result<_, _>>()?, open_ended })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, path: &str) -> bool {
        let pattern = Pattern::try_from(pattern.to_owned()).unwrap();
        Path::of_target(path.as_bytes()).readings().any(|reading| pattern.matches(reading))
    }

    #[test]
    fn no_spelling_slips_past_a_pattern() {
        for path in [
            "/orders",
            "/orders/",
            "//orders//1",
            "/%6Frders/1",
            "/orders;v=1/1",
            "/x/../orders",
            "/x/%2e%2e/orders",
            "/orders%2F1",
            "/orders\\1",
            "/orders/../x",
        ] {
            assert!(matches("/orders/**", path), "{path}");
        }
        assert!(matches("/items/{id}", "/items/a%2Fb"));
    }

    #[test]
    fn other_paths_do_not_match() {
        assert!(!matches("/orders/**", "/ordersx"));
        assert!(!matches("/items/{id}", "/items"));
        assert!(!matches("/items/*", "/items/1/2"));
    }
}
