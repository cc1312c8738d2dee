//! SHA-256 over length-prefixed parts, so that no value can imitate two others.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "serde_bytes")] pub [u8; 32]);

/// Half a digest, for keys that are kept by the million.
pub type ShortDigest = [u8; 16];

impl Digest {
    pub fn short(&self) -> ShortDigest {
        self.0.first_chunk().copied().unwrap_or_default()
    }

    /// A uniformly spread number, for picking a shard or a place in a rollout.
    pub fn number(&self) -> u64 {
        u64::from_le_bytes(self.0.last_chunk().copied().unwrap_or_default())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| "expected 64 hexadecimal digits")
    }
}

#[derive(Clone)]
pub struct Hasher(Sha256);

impl Hasher {
    /// Digests made for different purposes never collide.
    pub fn new(purpose: &str) -> Self {
        Self(Sha256::new()).part(purpose)
    }

    #[must_use]
    pub fn part(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        self.0.update((bytes.len() as u32).to_le_bytes());
        self.0.update(bytes);
        self
    }

    /// A list of any length, closed so that it cannot run into the parts after it.
    #[must_use]
    pub fn list(self, parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut hasher = parts.into_iter().fold(self, Self::part);
        hasher.0.update(u32::MAX.to_le_bytes());
        hasher
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}
