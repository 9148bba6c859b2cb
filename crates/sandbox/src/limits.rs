//! What a sandbox may ask for, and be asked.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use aenv_guest_protocol::environment;
use aenv_types::{Settings, Shape, Snapshot};

use crate::{Error, Result};

const VCPUS: RangeInclusive<u32> = 1..=32;
const MEMORY_MIB: RangeInclusive<u32> = 192..=256 << 10;
const DISK_MIB: RangeInclusive<u32> = 64..=1 << 20;
/// Every list reads it, and every transition writes it.
const MAX_METADATA_BYTES: usize = 64 << 10;
const MAX_METADATA: usize = 1000;
/// Requests in one sandbox's queue.
pub(crate) const MAX_WAITING: usize = 1000;

pub(crate) fn check_settings(settings: &Settings, snapshot: &Snapshot) -> Result<()> {
    check_shape(settings.shape)?;
    check_env(&settings.env, &snapshot.image.defaults.env)?;
    check_metadata(&settings.metadata)?;
    let Shape { vcpus, memory_mib, disk_mib } = snapshot.shape;
    let held = if snapshot.memory.is_some() && snapshot.shape != settings.shape {
        format!("a running machine with {vcpus} vCPUs, {memory_mib} MiB of memory and {disk_mib} MiB of disk")
    } else if !snapshot.disk.is_empty() && disk_mib != settings.shape.disk_mib {
        format!("a disk of {disk_mib} MiB")
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("the snapshot holds {held}: ask for the same, or for nothing")))
}

pub fn check_shape(shape: Shape) -> Result<()> {
    let limits = [
        (shape.vcpus, VCPUS, "vCPUs (cpuCount)"),
        (shape.memory_mib, MEMORY_MIB, "MiB of memory (memoryMB)"),
        (shape.disk_mib, DISK_MIB, "MiB of disk (diskSizeMB)"),
    ];
    match limits.into_iter().find(|(asked, allowed, _)| !allowed.contains(asked)) {
        Some((asked, allowed, unit)) => Err(Error::Invalid(format!(
            "{asked} {unit} is out of range: ask for {} to {}",
            allowed.start(),
            allowed.end()
        ))),
        None => Ok(()),
    }
}

/// A snapshot keeps its sandbox's variables, so they add up from one generation to the next.
fn check_env(own: &BTreeMap<String, String>, inherited: &BTreeMap<String, String>) -> Result<()> {
    environment::check_defaults(own)
        .and_then(|()| own.iter().try_for_each(|(name, value)| environment::check_variable(name, value)))
        .map_err(|error| Error::Invalid(error.to_string()))?;
    let mut all = inherited.clone();
    all.extend(own.clone());
    environment::check_defaults(&all).map_err(|error| {
        Error::Invalid(format!(
            "with the template's variables, {error}, and set the template's to \"\" in envVars"
        ))
    })
}

fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    if metadata.len() > MAX_METADATA || bytes_in(metadata) > MAX_METADATA_BYTES {
        return Err(Error::Invalid(format!(
            "the metadata is over the limit of {MAX_METADATA} entries or 64 KiB: keep large values in files"
        )));
    }
    Ok(())
}

fn bytes_in(pairs: &BTreeMap<String, String>) -> usize {
    pairs.iter().map(|(name, value)| name.len() + value.len()).sum()
}
