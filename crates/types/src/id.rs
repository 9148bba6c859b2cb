//! IDs. A plain [`Id`] is for hashes and for keys of mixed kinds, and the typed ones are for all else.

use derive_more::{Deref, Display, From, Into};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Lowercase letters and digits, so it is safe as a file name, an object key and a DNS label.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(try_from = "String")]
pub struct Id(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an ID: an ID is 1 to 63 lowercase letters and digits")]
pub struct InvalidId(String);

impl Id {
    pub const RANDOM_DIGITS: usize = 24;

    pub fn random() -> Self {
        Self(random_hex(Self::RANDOM_DIGITS / 2))
    }

    /// The ID of something that `inputs` fully determine.
    pub fn derived(inputs: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for input in inputs {
            hash.update((input.len() as u64).to_le_bytes());
            hash.update(input);
        }
        Self(hex::encode(&hash.finalize()[..24]))
    }

    /// The same, but different for each `owner`. With none it is [`Self::derived`].
    pub fn derived_for(owner: Option<&str>, inputs: &[&[u8]]) -> Self {
        Self::derived(&[inputs, owner.map(str::as_bytes).as_slice()].concat())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Declares an ID of one kind, which the compiler keeps apart from the others. It can stand in for a plain [`Id`], as the
/// name of a GC root or a file, but it takes an explicit conversion to make one from a plain `Id`.
macro_rules! typed_ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(Deref, Display, From, Into)]
        #[serde(transparent)]
        pub struct $name(Id);

        impl $name {
            pub fn random() -> Self {
                Self(Id::random())
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidId;

            fn try_from(text: String) -> Result<Self, InvalidId> {
                text.try_into().map(Self)
            }
        }
    )*};
}

typed_ids! {
    SandboxId,
    /// A sandbox has a new VM after each resume, and some VMs have no sandbox.
    VmId,
    VolumeId,
    NodeId,
    /// The ID of a template or a snapshot in the catalog.
    TemplateId,
    ManifestId,
    LayerId,
}

/// A build that succeeds becomes the template of the same ID.
pub type BuildId = TemplateId;

pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("the kernel gives random bytes");
    hex::encode(random)
}

impl TryFrom<String> for Id {
    type Error = InvalidId;

    fn try_from(text: String) -> Result<Self, InvalidId> {
        let fits = (1..64).contains(&text.len())
            && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
        if fits { Ok(Self(text)) } else { Err(InvalidId(text)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_leave_its_directory() {
        for text in ["", "..", "a/b", "A", "a b", &"a".repeat(64)] {
            assert!(Id::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn derivation_keeps_inputs_apart() {
        assert_ne!(Id::derived(&[b"ab", b"c"]), Id::derived(&[b"a", b"bc"]));
    }
}
