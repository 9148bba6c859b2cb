//! Reads extended attributes.

use std::path::Path;

use rustix::buffer::{SpareCapacity, spare_capacity};

/// Returns the name and value of each attribute whose name is `wanted`.
pub(crate) fn read(path: &Path, wanted: impl Fn(&[u8]) -> bool) -> Vec<(Vec<u8>, Vec<u8>)> {
    /// No list of names and no value is longer than 64 KiB.
    fn fetch(call: impl Fn(SpareCapacity<'_, u8>) -> rustix::io::Result<usize>) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(64 << 10);
        call(spare_capacity(&mut bytes)).ok().map(|_| bytes)
    }
    let names = fetch(|buffer| rustix::fs::listxattr(path, buffer)).unwrap_or_default();
    let value =
        |name: &[u8]| Some((name.to_vec(), fetch(|buffer| rustix::fs::getxattr(path, name, buffer))?));
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && wanted(name)).filter_map(value).collect()
}

/// Returns all attributes except overlayfs's own.
pub(crate) fn without_overlay(path: &Path) -> Vec<(Vec<u8>, Vec<u8>)> {
    read(path, |name| !name.starts_with(b"trusted.overlay."))
}
