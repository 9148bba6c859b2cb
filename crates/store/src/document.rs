//! The JSON objects in the store. Each starts with its version and ends with a checksum of all before that.

use std::io::{self, ErrorKind};

use aenv_types::Snapshot;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Only a manifest can have the later one, and only if it needs it, so that older nodes read all the others.
const VERSIONS: [u32; 2] = [1, 2];

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    document: T,
}

pub(crate) fn encode(document: &impl Serialize) -> io::Result<Vec<u8>> {
    encode_as(VERSIONS[0], document)
}

pub(crate) fn encode_manifest(manifest: &Snapshot) -> io::Result<Vec<u8>> {
    encode_as(VERSIONS[usize::from(manifest.needs_version_2())], manifest)
}

fn encode_as(version: u32, document: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(&Versioned { version, document })?;
    bytes.pop();
    bytes.extend(suffix(&bytes).into_bytes());
    Ok(bytes)
}

/// Fails with `InvalidData` if the document is corrupt. The checksum is optional, so that an operator can edit one.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let damaged = |cause: &dyn std::fmt::Display| {
        io::Error::new(ErrorKind::InvalidData, format!("it is damaged: {cause}"))
    };
    let (content, end) = bytes.split_at(bytes.len().saturating_sub(suffix(b"").len()));
    if end.starts_with(br#","crc32c":"#) && end != suffix(content).as_bytes() {
        return Err(damaged(&"its checksum is wrong"));
    }
    match serde_json::from_slice::<Versioned<()>>(bytes).map_err(|error| damaged(&error))?.version {
        version if VERSIONS.contains(&version) => {
            serde_json::from_slice(bytes).map_err(|error| damaged(&error))
        }
        newer => Err(io::Error::other(format!("format version {newer} needs a newer aenv: upgrade it"))),
    }
}

fn suffix(content: &[u8]) -> String {
    format!(r#","crc32c":"{:08x}"}}"#, crc32c::crc32c(content))
}

#[cfg(test)]
mod tests {
    use aenv_types::{ImageLayer, LayerKind};

    use super::*;

    const MANIFEST_V1: &str = r#"{"version":1,"shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"image":{"layers":[{"id":"a","size":4096},{"id":"b","size":8192}],"defaults":{"env":{"A":"1"},"user":"me","working_dir":null}},"disk":["c"],"memory":{"layers":["d"],"state":"e","platform":{"vmm":"qemu 7.2","cpu":"emulated"}}}"#;

    #[test]
    fn manifest_version_1_keeps_its_form() {
        let snapshot: Snapshot = decode(MANIFEST_V1.as_bytes()).unwrap();
        assert_eq!(snapshot.image.placements(None)[1].offset, 1 << 20);
        assert!(
            encode_manifest(&snapshot).unwrap().starts_with(&MANIFEST_V1.as_bytes()[..MANIFEST_V1.len() - 1])
        );
    }

    #[test]
    fn layers_that_have_joined_move_no_other_and_need_version_2() {
        let mut snapshot: Snapshot = decode(MANIFEST_V1.as_bytes()).unwrap();
        let layer = |kind| ImageLayer { kind, ..snapshot.image.layers[0].clone() };
        let [modules, joined @ ..] =
            [LayerKind::Image, LayerKind::Disk, LayerKind::DiskChanges, LayerKind::Image].map(layer);
        snapshot.image.layers.extend(joined);
        let memory = snapshot.memory.as_mut().unwrap();
        (memory.modules, memory.modules_at) = (Some(modules), Some(2));
        let places = snapshot.image.on_drive(snapshot.memory.as_ref());
        assert_eq!(Vec::from_iter(places.iter().map(|(offset, _)| offset >> 20)), [0, 1, 2, 3, 3, 4]);
        assert_eq!(places[3].1.kind, LayerKind::Disk);
        let bytes = encode_manifest(&snapshot).unwrap();
        assert!(bytes.starts_with(br#"{"version":2,"#) && decode::<Snapshot>(&bytes).unwrap() == snapshot);
    }

    #[test]
    fn no_flipped_bit_gives_another_manifest() {
        let snapshot: Snapshot = decode(MANIFEST_V1.as_bytes()).unwrap();
        let bytes = encode(&snapshot).unwrap();
        for bit in 0..8 * bytes.len() {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(decode::<Snapshot>(&flipped).ok().is_none_or(|read| read == snapshot));
        }
    }

    #[test]
    fn a_size_beyond_any_drive_does_not_wrap_the_next_offset() {
        for (first, second) in [(u64::MAX, 1), (1, u64::MAX)] {
            let text = MANIFEST_V1.replace("4096", &first.to_string()).replace("8192", &second.to_string());
            let mut image = decode::<Snapshot>(text.as_bytes()).unwrap().image;
            image.layers.push(image.layers[0].clone());
            assert_eq!(image.placements(None)[2].offset, u64::MAX);
        }
    }

    #[test]
    fn a_newer_document_asks_for_an_upgrade() {
        let error = decode::<Snapshot>(br#"{"version":3,"shape":"new"}"#).unwrap_err();
        assert!(error.to_string().contains("version 3 needs a newer aenv"), "{error}");
    }
}
