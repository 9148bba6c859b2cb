//! One transaction on a volume, with the bytes that it takes and the objects that it frees.

use std::time::Duration;

use aenv_catalog::{Chunk, Edit, Inode, InodeKind, VolumeRows};
use aenv_sync::blocking;
use aenv_types::Id;
use jiff::Timestamp;

use crate::attributes::{EXECUTE, NewAttributes, User, WRITE, inherit_mode};
use crate::content::CHUNK_SIZE;
use crate::filesystem::check_name;
use crate::{Error, Filesystem, Result, journal};

/// What each name counts for besides its file's size, so that the limit on bytes bounds the catalog's rows too.
pub(crate) const ENTRY_BYTES: i64 = 4096;
pub(crate) const MAX_SIZE: u64 = 1 << 50;

/// Dropping it undoes it. Nothing else may use the catalog meanwhile, because SQLite has one connection.
pub(crate) struct Change<'a> {
    filesystem: &'a Filesystem,
    pub(crate) rows: VolumeRows,
    /// The number for a new inode, and the position for a new entry.
    pub(crate) revision: u64,
    quota: Option<u64>,
    growth: i64,
    pub(crate) freed: Vec<Id>,
}

impl<'a> Change<'a> {
    pub(crate) async fn begin(filesystem: &'a Filesystem) -> Result<Self> {
        let quota = filesystem.catalog.quota().await?.storage_bytes();
        let mut rows = filesystem.rows();
        let revision = rows.begin().await?.ok_or(Error::Stale)?;
        Ok(Self { filesystem, rows, revision, quota, growth: 0, freed: Vec::new() })
    }

    pub(crate) async fn commit(mut self) -> Result<()> {
        let quota = self.quota.filter(|_| self.growth > 0);
        if self.growth != 0 && !self.rows.charge(self.growth, quota).await? {
            return Err(Error::OverQuota);
        }
        self.rows.commit(self.filesystem.journals.is_some()).await?;
        // Until then, what the store has of the volume still needs the objects that were freed.
        journal::flush(self.filesystem).await?;
        discard(self.filesystem, self.freed).await;
        Ok(())
    }

    pub(crate) async fn inode(&mut self, number: u64) -> Result<Inode> {
        self.rows.inode(number).await?.ok_or(Error::Stale)
    }

    /// Returns a directory that `user` may change, and what it has under `name`.
    pub(crate) async fn entry(
        &mut self,
        user: &User,
        directory: u64,
        name: &[u8],
    ) -> Result<(Inode, Option<Inode>)> {
        let directory = self.inode(directory).await?;
        if !directory.is_directory() {
            return Err(Error::NotDirectory);
        } else if !user.may(WRITE | EXECUTE, &directory) {
            return Err(Error::AccessDenied);
        }
        let found = self.rows.look_up(directory.number, check_name(name)?).await?;
        Ok((directory, found))
    }

    /// Guests notice a change by its time, so that moves on even if this node's clock is behind another's.
    pub(crate) async fn save(&mut self, inode: &mut Inode) -> Result<()> {
        inode.changed = Timestamp::now().max(inode.changed + Duration::from_micros(1));
        Ok(self.rows.edit(Edit::Inode(inode.number, Some(inode.clone()))).await?)
    }

    pub(crate) async fn save_modified(&mut self, inode: &mut Inode) -> Result<()> {
        inode.modified = Timestamp::now();
        self.save(inode).await
    }

    /// The inode is not saved yet.
    pub(crate) fn create(
        &mut self,
        user: &User,
        kind: InodeKind,
        directory: &Inode,
        new: &NewAttributes,
    ) -> Result<Inode> {
        let mut inode = user.new_inode(self.revision, kind, Some(directory));
        user.set(new, &mut inode)?;
        inherit_mode(directory, &mut inode);
        self.growth += inode.size.cast_signed();
        Ok(inode)
    }

    /// Saves both inodes.
    pub(crate) async fn link(&mut self, directory: &mut Inode, name: &[u8], inode: &mut Inode) -> Result<()> {
        self.rows
            .edit(Edit::Entry(directory.number, name.into(), Some((inode.number, self.revision))))
            .await?;
        self.growth += ENTRY_BYTES;
        inode.links += 1;
        if let InodeKind::Directory { parent } = &mut inode.kind {
            *parent = directory.number;
        }
        self.save(inode).await?;
        self.save_modified(directory).await
    }

    /// Saves only the directory.
    pub(crate) async fn unlink(
        &mut self,
        directory: &mut Inode,
        name: &[u8],
        inode: &mut Inode,
    ) -> Result<()> {
        self.rows.edit(Edit::Entry(directory.number, name.into(), None)).await?;
        self.growth -= ENTRY_BYTES;
        inode.links -= 1;
        self.save_modified(directory).await
    }

    /// Saves an inode that has lost a name, or deletes it if that was its last.
    pub(crate) async fn release(&mut self, mut inode: Inode) -> Result<()> {
        if inode.links > 0 {
            return self.save(&mut inode).await;
        } else if inode.is_directory() && !self.rows.entries(inode.number, 0, 1).await?.is_empty() {
            return Err(Error::NotEmpty);
        }
        self.resize(&mut inode, 0).await?;
        Ok(self.rows.edit(Edit::Inode(inode.number, None)).await?)
    }

    /// The inode is not saved yet.
    pub(crate) async fn resize(&mut self, inode: &mut Inode, size: u64) -> Result<()> {
        if size > MAX_SIZE {
            return Err(Error::OverQuota);
        }
        if size < inode.size {
            for (position, Chunk { object, length }) in
                self.rows.chunks(inode.number, size / CHUNK_SIZE..u64::MAX).await?
            {
                let length = length.min(size.saturating_sub(position * CHUNK_SIZE));
                self.freed.extend((length == 0).then(|| object.clone()));
                self.rows
                    .edit(Edit::Chunk(
                        inode.number,
                        position,
                        (length > 0).then_some(Chunk { object, length }),
                    ))
                    .await?;
            }
        }
        self.growth += size.cast_signed() - inode.size.cast_signed();
        inode.size = size;
        Ok(())
    }
}

/// Deletes objects that no file has. The next collection finds those that are left.
pub(crate) async fn discard(filesystem: &Filesystem, objects: Vec<Id>) {
    if !objects.is_empty() {
        let chunks = filesystem.chunks.clone();
        let _ = blocking(move || chunks.delete(objects)).await;
    }
}
