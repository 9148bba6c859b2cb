//! Encrypts what the catalog must keep and its readers must not see. The key is derived from the server's own API key,
//! which all nodes of a cluster have and the catalog does not.

use aenv_types::Project;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{SecureRandom, SystemRandom};

pub(crate) struct Cipher(LessSafeKey);

impl Cipher {
    pub(crate) fn new(api_key: &str) -> Self {
        let secret = Salt::new(HKDF_SHA256, b"aenv").extract(api_key.as_bytes());
        let key =
            secret.expand(&[b"catalog secrets 1"], &CHACHA20_POLY1305).expect("one key is a valid length");
        Self(LessSafeKey::new(key.into()))
    }

    /// The result is Base64 of a random nonce and the ciphertext.
    pub(crate) fn encrypt(&self, owner: &Project, secret: impl Into<Vec<u8>>) -> String {
        let mut nonce = [0; NONCE_LEN];
        let mut bytes = secret.into();
        SystemRandom::new().fill(&mut nonce).expect("the kernel gives random bytes");
        let unique = Nonce::assume_unique_for_key(nonce);
        let sealed = self.0.seal_in_place_append_tag(unique, Aad::from(owner.as_str()), &mut bytes);
        sealed.expect("a request is far shorter than the cipher's limit");
        BASE64_STANDARD.encode([&nonce[..], &bytes].concat())
    }

    /// Gives nothing if it was encrypted under another key or for another owner.
    pub(crate) fn decrypt(&self, owner: &Project, text: &str) -> Option<Vec<u8>> {
        let mut bytes = BASE64_STANDARD.decode(text).ok()?;
        let (nonce, ciphertext) = bytes.split_first_chunk_mut()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        Some(self.0.open_in_place(nonce, Aad::from(owner.as_str()), ciphertext).ok()?.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_and_owner_decrypt() {
        let (owner, other) = (Project::default(), "other".to_owned().try_into().unwrap());
        let [text, again] = [(); 2].map(|()| Cipher::new("key").encrypt(&owner, "password"));
        assert_ne!(text, again);
        assert_eq!(Cipher::new("key").decrypt(&owner, &text).unwrap(), b"password");
        assert_eq!(
            [Cipher::new("key").decrypt(&other, &text), Cipher::new("new").decrypt(&owner, &text)],
            [None, None]
        );
    }
}
