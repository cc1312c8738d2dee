//! Protobuf's `Duration`, which JSON writes as seconds, such as `"0.250s"`.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Seconds(pub f64);

impl Seconds {
    /// Turns a timeout off.
    pub const ZERO: Self = Self(0.0);
}

impl From<std::time::Duration> for Seconds {
    fn from(duration: std::time::Duration) -> Self {
        Self(duration.as_secs_f64())
    }
}

impl Serialize for Seconds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}s", self.0))
    }
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Text(String),
            /// Envoy takes this too.
            Fields {
                #[serde(default)]
                seconds: f64,
                #[serde(default)]
                nanos: f64,
            },
        }
        let text = match Written::deserialize(deserializer)? {
            Written::Text(text) => text,
            Written::Fields { seconds, nanos } => return Ok(Self(seconds + nanos / 1e9)),
        };
        let seconds = text.strip_suffix('s').and_then(|number| number.parse().ok());
        seconds.map(Self).ok_or_else(|| Error::custom(format!("expected seconds, found {text:?}")))
    }
}

impl From<Seconds> for std::time::Duration {
    fn from(Seconds(seconds): Seconds) -> Self {
        Self::from_secs_f64(seconds)
    }
}
