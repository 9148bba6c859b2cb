//! Encrypts what the catalog and the store must keep and their readers must not see. The key is derived from the server's
//! own API key, which all nodes of a cluster have and the catalog does not.

use std::sync::Arc;

use aenv_types::{Encrypted, Project};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{SecureRandom, SystemRandom};

/// The first key encrypts. The others are from API keys that the server had before, and only decrypt.
#[derive(Clone)]
pub struct Cipher(Arc<[LessSafeKey]>);

impl Cipher {
    pub fn new(api_key: &str, earlier: &[&str]) -> Self {
        let derive = |api_key: &&str| {
            let secret = Salt::new(HKDF_SHA256, b"aenv").extract(api_key.as_bytes());
            let key = secret.expand(&[b"catalog secrets 1"], &CHACHA20_POLY1305);
            LessSafeKey::new(key.expect("one key is a valid length").into())
        };
        Self([api_key].iter().chain(earlier).map(derive).collect())
    }

    /// The result is Base64 of a random nonce and the ciphertext.
    pub fn encrypt(&self, owner: &Project, secret: impl Into<Vec<u8>>) -> Encrypted {
        let mut nonce = [0; NONCE_LEN];
        let mut bytes = secret.into();
        SystemRandom::new().fill(&mut nonce).expect("the kernel gives random bytes");
        let unique = Nonce::assume_unique_for_key(nonce);
        let sealed = self.0[0].seal_in_place_append_tag(unique, Aad::from(owner.as_str()), &mut bytes);
        sealed.expect("a request is far shorter than the cipher's limit");
        Encrypted(BASE64_STANDARD.encode([&nonce[..], &bytes].concat()))
    }

    /// Gives nothing if it was encrypted under an unknown key or for another owner.
    pub fn decrypt(&self, owner: &Project, text: &Encrypted) -> Option<Vec<u8>> {
        self.0.iter().find_map(|key| open(key, owner, text))
    }

    pub fn decrypt_text(&self, owner: &Project, text: &Encrypted) -> Option<String> {
        String::from_utf8(self.decrypt(owner, text)?).ok()
    }

    /// If `text` is under an earlier key, returns it under the present one.
    pub fn renew(&self, owner: &Project, text: &Encrypted) -> Option<Encrypted> {
        self.0[1..].iter().find_map(|key| open(key, owner, text)).map(|secret| self.encrypt(owner, secret))
    }
}

fn open(key: &LessSafeKey, owner: &Project, Encrypted(text): &Encrypted) -> Option<Vec<u8>> {
    let mut bytes = BASE64_STANDARD.decode(text).ok()?;
    let (nonce, ciphertext) = bytes.split_first_chunk_mut()?;
    let nonce = Nonce::assume_unique_for_key(*nonce);
    Some(key.open_in_place(nonce, Aad::from(owner.as_str()), ciphertext).ok()?.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_key_and_the_same_owner_decrypt() {
        let (owner, other) = (Project::default(), "other".to_owned().try_into().unwrap());
        let [old, new, both] =
            [Cipher::new("old", &[]), Cipher::new("new", &[]), Cipher::new("new", &["old"])];
        let [text, again] = [(); 2].map(|()| old.encrypt(&owner, "password"));
        assert_ne!(text, again);
        assert_eq!([old.decrypt(&other, &text), new.decrypt(&owner, &text)], [None, None]);
        assert_eq!(both.decrypt(&owner, &text).unwrap(), b"password");
        let renewed = both.renew(&owner, &text).unwrap();
        assert_eq!(
            (new.decrypt(&owner, &renewed), both.renew(&owner, &renewed)),
            (Some("password".into()), None)
        );
    }
}
