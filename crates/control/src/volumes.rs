//! A project's volumes, and their mounts in a new sandbox.

use std::path::Path;

use aenv_types::VolumeMount;
use aenv_volume::{Paths, Volume};

use crate::{Error, ProjectControl, Result};

/// A guest must not be able to fill the store unless its user has said so.
const DEFAULT_MAX_BYTES: u64 = 64 << 30;
const MAX_VOLUMES: usize = 10_000;
const MAX_NAME: usize = 128;
const MAX_MOUNTS: usize = 16;
const MAX_PATH: usize = 1024;

#[derive(Clone)]
pub struct NewMount {
    /// The volume's.
    pub name: String,
    pub path: String,
    pub is_read_only: bool,
}

pub async fn create(project: &ProjectControl, name: String, max_bytes: Option<u64>) -> Result<Volume> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if !(1..=MAX_NAME).contains(&name.len()) || !name.bytes().all(is_allowed) {
        return Err(Error::Invalid(format!(
            "a volume's name must be 1 to {MAX_NAME} letters, digits, - and _"
        )));
    } else if list(project).await?.len() >= MAX_VOLUMES {
        return Err(Error::Invalid(format!(
            "the project is at the limit of {MAX_VOLUMES} volumes: delete some"
        )));
    }
    let max_bytes = max_bytes.unwrap_or(DEFAULT_MAX_BYTES).min(i64::MAX as u64);
    match project.control.volumes.create(project.records.project(), name.clone(), max_bytes).await {
        Err(aenv_volume::Error::Exists) => {
            Err(Error::Invalid(format!("a volume named {name} exists: choose another name")))
        }
        volume => Ok(volume?),
    }
}

pub async fn list(project: &ProjectControl) -> Result<Vec<Volume>> {
    Ok(project.records.catalog.volumes().await?)
}

pub async fn get(project: &ProjectControl, id: &str) -> Result<Volume> {
    let missing = || Error::NotFound(format!("the volume {id:.200?} was not found: see `aenv volume list`"));
    project.records.catalog.volume(id).await?.ok_or_else(missing)
}

/// A volume that has more already keeps it, and can only shrink.
pub async fn set_limit(project: &ProjectControl, id: &str, max_bytes: u64) -> Result<Volume> {
    project.records.catalog.set_volume_limit(&get(project, id).await?.id, max_bytes).await?;
    get(project, id).await
}

/// Sandboxes that have it mounted get errors from then on.
pub async fn delete(project: &ProjectControl, id: &str) -> Result<()> {
    Ok(project.control.volumes.delete(project.records.project(), get(project, id).await?.id).await?)
}

pub async fn files(project: &ProjectControl, id: &str) -> Result<Paths> {
    Ok(Paths(project.control.volumes.open(project.records.project(), &get(project, id).await?.id)))
}

pub(crate) async fn mounts(project: &ProjectControl, wanted: Vec<NewMount>) -> Result<Vec<VolumeMount>> {
    if wanted.len() > MAX_MOUNTS {
        return Err(Error::Invalid(format!("the volumes are over the limit of {MAX_MOUNTS}: mount fewer")));
    }
    let mut mounts: Vec<VolumeMount> = Vec::new();
    for NewMount { name, path, is_read_only } in wanted {
        check_path(&path)?;
        if mounts.iter().any(|mount| mount.path == path) {
            return Err(Error::Invalid(format!("two volumes have the path {path}: give each its own")));
        }
        let missing =
            || Error::Invalid(format!("there is no volume named {name:.200?}: see `aenv volume list`"));
        let volume = project.records.catalog.volume_named(&name).await?.ok_or_else(missing)?.id;
        mounts.push(VolumeMount { volume, name, path, is_read_only });
    }
    Ok(mounts)
}

fn check_path(path: &str) -> Result<()> {
    let is_plain = |rest: &str| rest.split('/').all(|name| !matches!(name, "" | "." | ".."));
    if !path.strip_prefix('/').is_some_and(is_plain) || path.len() > MAX_PATH || path.contains('\0') {
        return Err(Error::Invalid(format!(
            "{path:.200?} is no path for a volume: give an absolute one such as /mnt/data, with no . or .. or final slash"
        )));
    } else if ["/proc", "/sys", "/dev"].iter().any(|kernels| Path::new(path).starts_with(kernels)) {
        return Err(Error::Invalid(format!(
            "a volume at {path} would hide the kernel's own files: choose another path"
        )));
    }
    Ok(())
}
