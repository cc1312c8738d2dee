//! The patterns that match paths.

use percent_encoding::percent_decode;
use serde::Deserialize;

use super::Path;
use crate::fit::Fit;

/// Rails and others route `/login.json` as `/login`, and read the id in `/items/7.json` as `7`.
pub fn without_format(segment: &[u8]) -> Option<&[u8]> {
    segment.strip_suffix(b".json").or_else(|| segment.strip_suffix(b".xml"))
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
    pub fn fit(&self, segments: &[Vec<u8>]) -> Fit {
        Fit::from(self.open_ended || segments.len() == self.parts.len())
            .and(|| self.fit_start(segments))
    }

    /// Whether the path matches, or lies below one that does.
    pub fn fit_start(&self, segments: &[Vec<u8>]) -> Fit {
        let fit = |(place, (part, segment)): (usize, (&Part, &Vec<u8>))| match part {
            Part::Exact(exact) => Fit::of(exact == segment, || {
                same_but_for_case(exact, segment)
                    || place + 1 == segments.len()
                        && without_format(segment)
                            .is_some_and(|stem| same_but_for_case(exact, stem))
            }),
            Part::Any | Part::Parameter(_) => Fit::Surely,
        };
        Fit::from(segments.len() >= self.parts.len())
            .and(|| Fit::all(self.parts.iter().zip(segments).enumerate().map(fit)))
    }

    /// The readings of a path that may match.
    pub fn readings<'p>(&self, path: &'p Path) -> impl Iterator<Item = &'p [Vec<u8>]> {
        path.readings().filter(|reading| self.fit(reading).is_possible())
    }

    /// One spelling for the paths that an application may route alike: this pattern's own.
    pub fn respell<'a>(&'a self, path: &'a Path) -> Option<Vec<&'a [u8]>> {
        let spelled = |(place, segment): (usize, &'a Vec<u8>)| match self.parts.get(place) {
            Some(Part::Exact(exact)) => exact.as_slice(),
            _ => segment,
        };
        Some(self.readings(path).next()?.iter().enumerate().map(spelled).collect())
    }

    /// The text that every path of this pattern starts with, and whether one may go on after it.
    pub fn literal_start(&self) -> (String, bool) {
        let exact = self.parts.iter().map_while(|part| match part {
            Part::Exact(segment) => Some(["/", &String::from_utf8_lossy(segment)].concat()),
            Part::Any | Part::Parameter(_) => None,
        });
        (exact.clone().collect(), self.open_ended || exact.count() < self.parts.len())
    }

    /// Each parameter's place among the segments, and its name.
    pub fn parameters(&self) -> impl Iterator<Item = (usize, &str)> {
        self.parts.iter().enumerate().filter_map(|(place, part)| match part {
            Part::Parameter(name) => Some((place, name.as_str())),
            _ => None,
        })
    }
}

/// Express and ASP.NET route without regard to case, the latter in any alphabet.
fn same_but_for_case(exact: &[u8], segment: &[u8]) -> bool {
    let folded = |bytes| String::from_utf8_lossy(bytes).to_lowercase();
    exact.eq_ignore_ascii_case(segment) || !exact.is_ascii() && folded(exact) == folded(segment)
}

impl std::str::FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_owned().try_into()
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
        let part = |piece: &str| match piece.strip_circumfix('{', '}') {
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
        pattern.readings(&Path::of_target(path.as_bytes())).next().is_some()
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
        assert!(matches("/café", "/CAF%C3%89"));
        for path in [
            "/V1/Login",
            "/v1//../login",
            "/v1/a%2Fb/../login",
            "/v1/%2e%2e/../login",
            "/v1/..;/../login",
            "/v1/a\\b/../login",
            "//host/v1/login",
            "/v1/login#x",
            "/v1/login.json",
        ] {
            assert!(matches("/v1/login", path), "{path}");
        }
    }

    #[test]
    fn other_paths_do_not_match() {
        assert!(!matches("/orders/**", "/ordersx"));
        assert!(!matches("/login", "/login.css"));
        assert!(!matches("/items/{id}", "/items"));
        assert!(!matches("/items/*", "/items/1/2"));
    }
}
