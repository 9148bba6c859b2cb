//! Making, opening and deleting volumes.

use std::sync::Arc;

use aenv_catalog::{Catalog, Edit, Inode, InodeKind, Volume};
use aenv_store::Chunks;
use aenv_types::{Project, VolumeId};

use crate::attributes::User;
use crate::filesystem::ROOT;
use crate::journal::{self, Journals};
use crate::paths::DEFAULT_OWNER;
use crate::restore::{self, LostVolume};
use crate::{Error, Filesystem, Result, collect};

#[derive(Clone)]
pub struct Volumes {
    pub(crate) catalog: Catalog,
    pub(crate) chunks: Arc<Chunks>,
    /// Only if the store would outlast the catalog.
    pub(crate) journals: Option<Arc<Journals>>,
}

impl Volumes {
    pub fn new(catalog: Catalog, chunks: Chunks) -> Self {
        let journals = (chunks.is_remote() && !catalog.is_shared()).then(Arc::default);
        Self { catalog, chunks: chunks.into(), journals }
    }

    /// The caller must have found the volume in this project.
    pub fn open(&self, project: &Project, id: &VolumeId) -> Filesystem {
        let (chunks, journals) = (self.chunks.clone(), self.journals.clone());
        Filesystem { catalog: self.catalog.of(project), id: id.clone(), chunks, journals }
    }

    pub async fn create(&self, project: &Project, name: String, max_bytes: u64) -> Result<Volume> {
        let volume = Volume { id: VolumeId::random(), name, max_bytes, used_bytes: 0 };
        let user = User::default();
        let mut root =
            Inode { links: 1, ..user.new_inode(ROOT, InodeKind::Directory { parent: ROOT }, None) };
        user.set(&DEFAULT_OWNER, &mut root)?;

        let filesystem = self.open(project, &volume.id);
        let mut rows = filesystem.rows();
        if !rows.create(&volume, ROOT).await? {
            return Err(Error::Exists);
        }
        rows.edit(Edit::Inode(ROOT, Some(root))).await?;
        rows.set_journal_since(if self.journals.is_some() { ROOT } else { 0 }).await?;
        rows.commit(self.journals.is_some()).await?;
        // The volume exists by now, so a failure must not say otherwise. Its first change stores this entry too.
        let _ = journal::flush(&filesystem).await;
        Ok(volume)
    }

    /// Its files are gone at once, and the room that they take is freed in the background.
    pub async fn delete(&self, project: &Project, id: VolumeId) -> Result<()> {
        self.catalog.of(project).delete_volume(&id).await?;
        // The first rows to go include the root.
        self.catalog.purge_volume(&id).await?;
        let this = self.clone();
        tokio::spawn(async move { collect::purge(&this, &id).await });
        Ok(())
    }

    /// Deletes what crashes have left in the store, and shortens journals.
    pub async fn collect(&self) -> Result<()> {
        collect::collect(self, jiff::Timestamp::now() - collect::GRACE).await
    }

    /// Lists the volumes that have a journal in the store, and that this catalog neither has nor has restored.
    pub async fn of_others(&self) -> Result<Vec<LostVolume>> {
        restore::of_others(self).await
    }

    /// Makes a copy of each, so that neither catalog can harm the other if the first comes back. Returns how many.
    pub async fn restore(&self, lost: Vec<LostVolume>) -> Result<u64> {
        restore::restore_all(self, lost).await
    }

    /// The ID of this catalog's copy of a volume, if it has made one.
    pub async fn copy_of(&self, original: &VolumeId) -> Result<Option<VolumeId>> {
        restore::copy_of(self, original).await
    }

    /// Lists the volumes that this catalog has copied, and whose own objects are still kept.
    pub async fn originals(&self) -> Result<Vec<VolumeId>> {
        restore::originals(self).await
    }

    /// Deletes the objects of one of [`Self::originals`], whose server is lost for good.
    pub async fn forget(&self, original: &VolumeId) -> Result<()> {
        restore::forget(self, original).await
    }
}
