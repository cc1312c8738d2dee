//! Encrypts stored answers.
//!
//! A stored answer is a 0 and the answer, or a 1, a 24-byte nonce and the answer under
//! XChaCha20-Poly1305. It is bound to its namespace and key, so it cannot be moved to another.

use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};
use weir_core::digest::Digest;

use crate::{Error, Name, Result};

const PLAIN: u8 = 0;
const SEALED: u8 = 1;

/// The first key encrypts. All of them decrypt, so keys can be rotated.
#[derive(Clone, Default)]
pub struct AnswerKeys(Vec<XChaCha20Poly1305>);

impl AnswerKeys {
    /// Each key is 64 hexadecimal digits, as from `openssl rand -hex 32`.
    pub fn parse(keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let cipher = |text: &str| XChaCha20Poly1305::new_from_slice(&hex::decode(text).ok()?).ok();
        let ciphers: Option<_> = keys.into_iter().map(|text| cipher(text.as_ref())).collect();
        ciphers.map(Self).ok_or(Error::invalid("expected an answer key of 64 hexadecimal digits"))
    }

    pub(super) fn seal(&self, namespace: &Name, key: Digest, answer: &[u8]) -> Option<Vec<u8>> {
        let Some(cipher) = self.0.first() else { return Some([&[PLAIN], answer].concat()) };
        let nonce: [u8; 24] = rand::random();
        let payload = Payload { msg: answer, aad: &bound_to(namespace, key) };
        Some([&[SEALED][..], &nonce, &cipher.encrypt(&nonce.into(), payload).ok()?].concat())
    }

    pub(super) fn open(&self, namespace: &Name, key: Digest, stored: &[u8]) -> Option<Vec<u8>> {
        let (nonce, msg) = match stored.split_first()? {
            (&PLAIN, answer) => return Some(answer.to_vec()),
            (&SEALED, rest) => rest.split_first_chunk::<24>()?,
            _ => return None,
        };
        let aad = &bound_to(namespace, key);
        self.0.iter().find_map(|cipher| cipher.decrypt(nonce.into(), Payload { msg, aad }).ok())
    }
}

fn bound_to(namespace: &Name, key: Digest) -> Vec<u8> {
    [&key.0, namespace.as_bytes()].concat()
}
