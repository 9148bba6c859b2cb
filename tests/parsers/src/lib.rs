//! What must hold for our parsers on any input.
//!
//! Each family has `check`, which panics on a fault and says whether the parser accepted the input, and `seeds`, which
//! are all accepted. An input's first byte chooses how the rest is used.

// A check reports a fault by panicking.
#![allow(clippy::unwrap_used)]

pub mod compose;
pub mod conversion;
pub mod docker;
pub mod egress;
mod erofs;
pub mod frames;
pub mod guest;
pub mod layers;
pub mod manifests;
mod memory;
pub mod settings;
mod tars;
pub mod variables;

use serde::Serialize;
use serde::de::DeserializeOwned;

const MIB: usize = 1 << 20;

/// Puts `seeds` in the fuzzer's corpus, which `AENV_CORPUS` names.
pub fn sow(seeds: &[Vec<u8>]) {
    let Some(corpus) = std::env::var_os("AENV_CORPUS") else { return };
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(std::path::Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
}

fn seed(mode: u8, rest: impl AsRef<[u8]>) -> Vec<u8> {
    [&[mode], rest.as_ref()].concat()
}

/// The little-endian number in the `width` bytes at `at`.
fn number(bytes: &[u8], at: usize, width: usize) -> u64 {
    bytes[at..at + width].iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn index(number: u64) -> usize {
    number.try_into().unwrap()
}

/// Checks that whatever parses from `json` can be serialised again, and then parses to the same value.
fn round_trip<T: Serialize + DeserializeOwned>(json: &[u8]) -> Option<T> {
    let read: T = memory::within(4096 + 64 * json.len(), || serde_json::from_slice(json)).ok()?;
    let written = serde_json::to_string(&read).unwrap();
    assert_eq!(serde_json::to_string(&serde_json::from_str::<T>(&written).unwrap()).unwrap(), written);
    Some(read)
}
