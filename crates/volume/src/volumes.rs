//! Making and deleting volumes, and collecting what crashes have left in the store.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Catalog, Inode, InodeKind, Volume};
use aenv_store::Chunks;
use aenv_sync::blocking;
use aenv_types::{Id, Project, VolumeId};
use jiff::Timestamp;
use tokio::runtime::Handle;

use crate::attributes::User;
use crate::content::volume_of;
use crate::filesystem::ROOT;
use crate::paths::{DEFAULT_OWNER, drop_upload};
use crate::{Error, Filesystem, Result};

/// No write takes this long from its upload to its transaction, whatever grace a collection is asked for.
const GRACE: Duration = Duration::from_secs(3600);
const BATCH: usize = 500;

#[derive(Clone)]
pub struct Volumes {
    catalog: Catalog,
    chunks: Arc<Chunks>,
}

impl Volumes {
    pub fn new(catalog: Catalog, chunks: Chunks) -> Self {
        Self { catalog, chunks: chunks.into() }
    }

    /// The caller must have found the volume in this project.
    pub fn open(&self, project: &Project, id: &VolumeId) -> Filesystem {
        Filesystem { catalog: self.catalog.of(project), id: id.clone(), chunks: self.chunks.clone() }
    }

    pub async fn create(&self, project: &Project, name: String, max_bytes: u64) -> Result<Volume> {
        let volume = Volume { id: VolumeId::random(), name, max_bytes, used_bytes: 0 };
        let user = User::default();
        let mut root =
            Inode { links: 1, ..user.new_inode(ROOT, InodeKind::Directory { parent: ROOT }, None) };
        user.set(&DEFAULT_OWNER, &mut root)?;
        self.catalog.of(project).add_volume(&volume, &root).await?.then_some(volume).ok_or(Error::Exists)
    }

    /// Its files are gone at once, and the room that they take is freed in the background.
    pub async fn delete(&self, project: &Project, id: VolumeId) -> Result<()> {
        self.catalog.of(project).delete_volume(&id).await?;
        // The first rows to go include the root.
        self.purge_some(&id).await?;
        let this = self.clone();
        tokio::spawn(async move { while let Ok(true) = this.purge_some(&id).await {} });
        Ok(())
    }

    /// Returns whether there may be more.
    async fn purge_some(&self, id: &VolumeId) -> Result<bool> {
        let Some(objects) = self.catalog.purge_volume(id).await? else { return Ok(false) };
        let chunks = self.chunks.clone();
        Ok(blocking(move || chunks.delete(objects)).await.map(|()| true)?)
    }

    pub async fn collect(&self) -> Result<()> {
        self.collect_before(Timestamp::now() - GRACE).await
    }

    /// Deletes the uploads and the objects from before `horizon` that no file has.
    pub(crate) async fn collect_before(&self, horizon: Timestamp) -> Result<()> {
        let volumes = self.catalog.all_volumes().await?;
        if volumes.is_empty() {
            return Ok(());
        }
        for (project, volume, number) in self.catalog.abandoned_uploads(horizon).await? {
            drop_upload(&self.open(&project, &volume), number).await?;
        }
        for (id, deleted_at) in &volumes {
            while deleted_at.is_some() && self.purge_some(id).await? {}
        }
        let own = HashSet::<String>::from_iter(volumes.iter().map(|(id, _)| id.to_string()));
        let (Self { catalog, chunks }, runtime) = (self.clone(), Handle::current());
        blocking(move || {
            let is_own = |object: &Id| volume_of(object).is_some_and(|volume| own.contains(volume));
            let mut objects =
                chunks.written_before(horizon.into()).filter(|it| it.as_ref().map_or(true, is_own)).fuse();
            loop {
                let mut batch = objects.by_ref().take(BATCH).collect::<io::Result<Vec<Id>>>()?;
                if batch.is_empty() {
                    return Result::Ok(());
                }
                let used = runtime.block_on(catalog.used_chunks(&batch))?;
                batch.retain(|object| !used.contains(object));
                chunks.delete(batch)?;
            }
        })
        .await?;
        for (id, deleted_at) in &volumes {
            if deleted_at.is_some_and(|time| time + GRACE < horizon) {
                self.catalog.forget_volume(id).await?;
            }
        }
        Ok(())
    }
}
