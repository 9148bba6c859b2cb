//! One volume's files, by the numbers of their inodes. This part only reads.

use std::sync::Arc;

use aenv_catalog::{Inode, InodeKind, ProjectCatalog, Volume, VolumeRows};
use aenv_store::Chunks;
use aenv_types::VolumeId;

use crate::journal::Journals;
use crate::{Error, Result};

pub(crate) const ROOT: u64 = 1;
pub(crate) const MAX_NAME: usize = 255;
pub(crate) const MAX_PATH: usize = 4095;

#[derive(Clone)]
pub struct Filesystem {
    pub(crate) catalog: ProjectCatalog,
    pub(crate) id: VolumeId,
    pub(crate) chunks: Arc<Chunks>,
    pub(crate) journals: Option<Arc<Journals>>,
}

impl Filesystem {
    pub(crate) fn rows(&self) -> VolumeRows {
        self.catalog.volume_rows(&self.id)
    }

    pub(crate) async fn describe(&self) -> Result<Volume> {
        self.catalog.volume(self.id.as_str()).await?.ok_or(Error::Stale)
    }

    pub(crate) async fn inode(&self, number: u64) -> Result<Inode> {
        self.rows().inode(number).await?.ok_or(Error::Stale)
    }

    /// The root is its own parent.
    pub(crate) async fn look_up(&self, directory: &Inode, name: &[u8]) -> Result<Inode> {
        let InodeKind::Directory { parent } = directory.kind else { return Err(Error::NotDirectory) };
        match name {
            b"." => Ok(directory.clone()),
            b".." => self.inode(parent).await,
            _ => self.rows().look_up(directory.number, check_name(name)?).await?.ok_or(Error::NotFound),
        }
    }
}

pub(crate) fn check_name(name: &[u8]) -> Result<&[u8]> {
    if name.len() > MAX_NAME {
        Err(Error::NameTooLong)
    } else if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
        Err(Error::Invalid("that is no name for a file"))
    } else {
        Ok(name)
    }
}
