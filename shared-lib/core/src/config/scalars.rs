//! The small values that settings are made of.

use std::{
    borrow::Borrow,
    fmt::{self, Display},
    ops::Deref,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize, Serializer};

use crate::{MILLISECOND, Micros, SECOND, digest::Digest};

/// Lets a type that parses from text be a JSON string.
macro_rules! from_string {
    ($($type:ty),*) => {$(
        impl TryFrom<String> for $type {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }
    )*};
}

from_string!(Name, HeaderName, Span, Size, Percent, Pointer);

/// Up to 64 letters, digits, `-` and `_`.
// That keeps a name harmless in Redis keys, metric names and headers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct Name(pub(super) Arc<str>);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        if (1..=64).contains(&text.len()) && text.bytes().all(allowed) {
            Ok(Self(text.into()))
        } else {
            Err(format!("expected a name of 1 to 64 letters, digits, `-` and `_`, found {text:?}"))
        }
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The lists are short, and `sort` would add 6 KB to the Wasm module.
pub(super) fn sort_names(names: &mut Vec<Name>) {
    for name in std::mem::take(names) {
        names.insert(names.partition_point(|other| *other < name), name);
    }
}

/// The name of an HTTP header, in any letter case.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct HeaderName(String);

impl FromStr for HeaderName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
        if text.eq_ignore_ascii_case("host") {
            // Envoy keeps it under its HTTP/2 name.
            Ok(Self(":authority".to_owned()))
        } else if !text.is_empty() && text.bytes().all(allowed) {
            Ok(Self(text.to_ascii_lowercase()))
        } else {
            Err(format!("expected a header name, found {text:?}"))
        }
    }
}

impl Deref for HeaderName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// A length of time from `1ms` to `366d`, such as `250ms`, `1s`, `3m` or `24h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct Span(Micros);

impl Span {
    pub const MAX: Micros = 366 * 24 * 3600 * SECOND;

    pub const fn of<const MICROS: Micros>() -> Self {
        Self(MICROS)
    }

    pub const fn micros(self) -> Micros {
        self.0
    }

    pub const fn duration(self) -> Duration {
        Duration::from_micros(self.0)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let micros = humantime::parse_duration(text).map(|span| span.as_micros().try_into());
        match micros {
            Ok(Ok(micros @ MILLISECOND..=Self::MAX)) => Ok(Self(micros)),
            _ => Err(format!("expected a time from \"1ms\" to \"366d\", found {text:?}")),
        }
    }
}

/// A number of bytes up to `1024MB`, such as `512B`, `64KB` or `1MB`. A KB is 1024 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct Size(pub usize);

impl Size {
    /// The largest body that a rule may hold or store.
    pub const MAX_BODY: Self = Self(16 << 20);

    pub(super) const fn megabyte() -> Self {
        Self(1 << 20)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (digits, unit) =
                text.split_at_checked(text.find(|c: char| !c.is_ascii_digit())?)?;
            let unit = match unit.trim().to_ascii_uppercase().as_str() {
                "B" => 1,
                "KB" | "KIB" => 1 << 10,
                "MB" | "MIB" => 1 << 20,
                _ => return None,
            };
            digits.parse::<usize>().ok()?.checked_mul(unit).filter(|&bytes| bytes <= 1 << 30)
        };
        let expected =
            || format!("expected a size such as \"64KB\", up to \"1024MB\", found {text:?}");
        parse().map(Self).ok_or_else(expected)
    }
}

/// From `0%` to `100%`, in steps of `0.01%`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct Percent(u16);

impl Percent {
    const WHOLE: u16 = 10_000;

    /// Whether a key is in this share. A key's place is fixed, so a larger share only adds keys.
    pub fn includes(self, key: impl FnOnce() -> Digest) -> bool {
        self.0 == Self::WHOLE || key().number() % u64::from(Self::WHOLE) < u64::from(self.0)
    }

    /// This share of a count, rounded up.
    pub fn of(self, count: u64) -> u64 {
        let (share, whole) = (u64::from(self.0), u64::from(Self::WHOLE));
        count / whole * share + (count % whole * share).div_ceil(whole)
    }
}

impl Default for Percent {
    fn default() -> Self {
        Self(Self::WHOLE)
    }
}

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let number = text.strip_suffix('%')?.trim();
            let (whole, hundredths) = number.split_once('.').unwrap_or((number, ""));
            let digits = format!("{whole}{hundredths:0<2}");
            digits
                .parse()
                .ok()
                .filter(|&n| !whole.is_empty() && hundredths.len() <= 2 && n <= Self::WHOLE)
        };
        let expected = || format!("expected a percentage from \"0%\" to \"100%\", found {text:?}");
        parse().map(Self).ok_or_else(expected)
    }
}

/// A JSON Pointer such as `/order/id`. It also names a form field, or protobuf fields by number.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(with = "String"))]
#[serde(try_from = "String")]
pub struct Pointer {
    steps: Vec<String>,
    field_numbers: Vec<u64>,
}

impl Pointer {
    pub fn steps(&self) -> &[String] {
        &self.steps
    }

    /// The steps as protobuf field numbers. A step that is not a number is 0, which no field has.
    pub fn field_numbers(&self) -> &[u64] {
        &self.field_numbers
    }
}

impl FromStr for Pointer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let steps = text.strip_prefix('/').filter(|steps| steps.split('/').count() <= 32);
        let steps = steps.ok_or_else(|| {
            format!("expected a pointer such as \"/order/id\", up to 32 deep, found {text:?}")
        })?;
        let steps: Vec<_> =
            steps.split('/').map(|step| step.replace("~1", "/").replace("~0", "~")).collect();
        let field_numbers = steps.iter().map(|step| step.parse().unwrap_or(0)).collect();
        Ok(Self { steps, field_numbers })
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps
            .iter()
            .try_for_each(|step| write!(f, "/{}", step.replace('~', "~0").replace('/', "~1")))
    }
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(with = "OneOrMany", rename = "AnyOf", bound = ""))]
#[serde(try_from = "OneOrMany", bound = "T: FromStr<Err: Display>")]
pub(super) struct AnyOf<T>(pub Vec<T>);

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl<T: FromStr<Err: Display>> TryFrom<OneOrMany> for AnyOf<T> {
    type Error = String;

    fn try_from(given: OneOrMany) -> Result<Self, String> {
        let texts = match given {
            OneOrMany::One(text) => vec![text],
            OneOrMany::Many(list) if list.is_empty() => Err("expected at least one value")?,
            OneOrMany::Many(list) => list,
        };
        let values = texts.iter().map(|text| text.parse::<T>().map_err(|error| error.to_string()));
        values.collect::<Result<_, _>>().map(Self)
    }
}
