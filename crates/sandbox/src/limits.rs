//! What a sandbox may be created with.

use std::collections::BTreeMap;

use aenv_guest_protocol::environment;
use aenv_machine::check_shape;
use aenv_types::{Settings, Shape, Snapshot};

use crate::error::{Error, Result};

/// Every list reads the metadata, and every transition writes it.
const MAX_METADATA_BYTES: usize = 64 << 10;
const MAX_METADATA: usize = 1000;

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
    let bytes: usize = metadata.iter().map(|(name, value)| name.len() + value.len()).sum();
    if metadata.len() > MAX_METADATA || bytes > MAX_METADATA_BYTES {
        return Err(Error::Invalid(format!(
            "the metadata is over the limit of {MAX_METADATA} entries or 64 KiB: keep large values in files"
        )));
    }
    Ok(())
}
