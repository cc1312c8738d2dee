//! Encrypts stored answers and notes.
//!
//! A stored answer is a 0 and the answer, or a 1, a 24-byte nonce and the answer under
//! XChaCha20-Poly1305. It is bound to its namespace and key, so it cannot be moved to another.
//! A stored note is text: the note itself, or `sealed:` and that second form in Base64.

use base64::{Engine, prelude::BASE64_STANDARD};
use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};
use weir_core::{digest::Digest, idempotency::Claim};

use crate::{Error, Name, Result};

const PLAIN: u8 = 0;
const SEALED: u8 = 1;
const SEALED_NOTE: &str = "sealed:";

/// What a sealed value is for. A client chooses much of a note, so none may pass for an answer.
const ANSWER: &[u8] = b"";
const NOTE: &[u8] = b"\0note";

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
        encrypt(cipher, answer, &bound_to(namespace, key, ANSWER))
    }

    pub(super) fn open(&self, namespace: &Name, key: Digest, stored: &[u8]) -> Option<Vec<u8>> {
        match stored.split_first()? {
            (&PLAIN, answer) => Some(answer.to_vec()),
            _ => self.decrypt(stored, &bound_to(namespace, key, ANSWER)),
        }
    }

    pub(super) fn seal_note(&self, namespace: &Name, claim: &mut Claim) {
        let Some(cipher) = self.0.first() else { return };
        let sealed = encrypt(cipher, claim.note.as_bytes(), &bound_to(namespace, claim.key, NOTE));
        claim.note = SEALED_NOTE.to_owned();
        BASE64_STANDARD.encode_string(sealed.unwrap_or_default(), &mut claim.note);
    }

    pub(super) fn open_note(&self, namespace: &Name, key: Digest, stored: &str) -> Option<String> {
        let Some(Ok(sealed)) = stored.strip_prefix(SEALED_NOTE).map(|s| BASE64_STANDARD.decode(s))
        else {
            return Some(stored.to_owned());
        };
        String::from_utf8(self.decrypt(&sealed, &bound_to(namespace, key, NOTE))?).ok()
    }

    fn decrypt(&self, sealed: &[u8], aad: &[u8]) -> Option<Vec<u8>> {
        let (nonce, msg) = sealed.strip_prefix(&[SEALED])?.split_first_chunk::<24>()?;
        self.0.iter().find_map(|cipher| cipher.decrypt(nonce.into(), Payload { msg, aad }).ok())
    }
}

fn encrypt(cipher: &XChaCha20Poly1305, msg: &[u8], aad: &[u8]) -> Option<Vec<u8>> {
    let nonce: [u8; 24] = rand::random();
    let encrypted = cipher.encrypt(&nonce.into(), Payload { msg, aad }).ok()?;
    Some([&[SEALED][..], &nonce, &encrypted].concat())
}

fn bound_to(namespace: &Name, key: Digest, purpose: &[u8]) -> Vec<u8> {
    [&key.0, namespace.as_bytes(), purpose].concat()
}
