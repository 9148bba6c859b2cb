//! The changes that make, move and remove names, and that set attributes.

use aenv_catalog::{Inode, InodeKind};
use aenv_types::Id;

use crate::attributes::{NewAttributes, User};
use crate::change::Change;
use crate::filesystem::{MAX_PATH, ROOT};
use crate::{Error, Filesystem, Result};

/// A directory's inode, and a name in it.
pub(crate) type Place<'a> = (u64, &'a [u8]);

/// Changes a volume for one request.
pub(crate) struct Editor<'a> {
    pub(crate) filesystem: &'a Filesystem,
    pub(crate) user: &'a User,
    /// A client that has lost its connection sends a request again, and it then has the same ID.
    pub(crate) request: Option<Id>,
}

impl Editor<'_> {
    pub(crate) async fn make(
        &self,
        (directory, name): Place<'_>,
        kind: InodeKind,
        new: &NewAttributes,
    ) -> Result<Inode> {
        if matches!(&kind, InodeKind::Symlink { target } if target.len() > MAX_PATH) {
            return Err(Error::NameTooLong);
        }
        let mut change = Change::begin(self.filesystem).await?;
        let (mut directory, found) = change.entry(self.user, directory, name).await?;
        if let Some(found) = found {
            return self.if_repeated(change, Some(found), Error::Exists).await;
        }
        let mut inode =
            Inode { named_by: self.request.clone(), ..change.create(self.user, kind, &directory, new)? };
        change.link(&mut directory, name, &mut inode).await?;
        change.commit().await.map(|()| inode)
    }

    pub(crate) async fn link(&self, number: u64, (directory, name): Place<'_>) -> Result<Inode> {
        let mut change = Change::begin(self.filesystem).await?;
        let (mut directory, found) = change.entry(self.user, directory, name).await?;
        if let Some(found) = found {
            return self.if_repeated(change, Some(found), Error::Exists).await;
        }
        let mut inode = Inode { named_by: self.request.clone(), ..change.inode(number).await? };
        if inode.is_directory() {
            return Err(Error::IsDirectory);
        } else if inode.links == 0 {
            return Err(Error::Stale);
        }
        change.link(&mut directory, name, &mut inode).await?;
        change.commit().await.map(|()| inode)
    }

    pub(crate) async fn remove(&self, (number, name): Place<'_>, is_directory: bool) -> Result<()> {
        let mut change = Change::begin(self.filesystem).await?;
        let (mut directory, found) = change.entry(self.user, number, name).await?;
        let Some(mut inode) = found else { return change.commit().await.and(Err(Error::NotFound)) };
        check_kind(&inode, is_directory)?;
        self.user.check_removal(&directory, &inode)?;
        change.unlink(&mut directory, name, &mut inode).await?;
        change.release(inode).await?;
        change.commit().await
    }

    pub(crate) async fn rename(&self, from: Place<'_>, to: Place<'_>) -> Result<()> {
        let mut change = Change::begin(self.filesystem).await?;
        let (mut source, found) = change.entry(self.user, from.0, from.1).await?;
        let (_, replaced) = change.entry(self.user, to.0, to.1).await?;
        let Some(mut inode) = found else {
            return self.if_repeated(change, replaced, Error::NotFound).await.map(drop);
        };
        if replaced.as_ref().is_some_and(|replaced| replaced.number == inode.number) {
            return Ok(());
        }
        let mut above = to.0;
        while inode.is_directory() && above != ROOT {
            match change.inode(above).await?.kind {
                InodeKind::Directory { parent } if above != inode.number => above = parent,
                _ => return Err(Error::Invalid("a directory cannot move into itself")),
            }
        }
        self.user.check_removal(&source, &inode)?;
        change.unlink(&mut source, from.1, &mut inode).await?;
        // It may be the source, which has just changed.
        let mut target = change.inode(to.0).await?;
        if let Some(mut replaced) = replaced {
            check_kind(&replaced, inode.is_directory())?;
            self.user.check_removal(&target, &replaced)?;
            change.unlink(&mut target, to.1, &mut replaced).await?;
            change.release(replaced).await?;
        }
        inode.named_by = self.request.clone();
        change.link(&mut target, to.1, &mut inode).await?;
        change.commit().await
    }

    /// Returns the inode as it was, and as it is.
    pub(crate) async fn set_attributes(&self, number: u64, new: &NewAttributes) -> Result<[Inode; 2]> {
        let mut change = Change::begin(self.filesystem).await?;
        let old = change.inode(number).await?;
        let mut inode = old.clone();
        let modified = new.modified.or(new.size.map(|_| None));
        self.user.set(&NewAttributes { modified, ..*new }, &mut inode)?;
        if let Some(size) = new.size {
            check_file(&inode)?;
            change.resize(&mut inode, size).await?;
        }
        change.save(&mut inode).await?;
        change.commit().await.map(|()| [old, inode])
    }

    /// The first attempt may have failed before its change was in the journal, so a repeat commits too.
    async fn if_repeated(&self, change: Change<'_>, found: Option<Inode>, otherwise: Error) -> Result<Inode> {
        let found = found
            .filter(|found| self.request.is_some() && found.named_by == self.request)
            .ok_or(otherwise)?;
        change.commit().await.map(|()| found)
    }
}

fn check_kind(inode: &Inode, is_directory: bool) -> Result<()> {
    match (inode.is_directory(), is_directory) {
        (true, false) => Err(Error::IsDirectory),
        (false, true) => Err(Error::NotDirectory),
        _ => Ok(()),
    }
}

pub(crate) fn check_file(inode: &Inode) -> Result<()> {
    match inode.kind {
        InodeKind::File => Ok(()),
        InodeKind::Directory { .. } => Err(Error::IsDirectory),
        InodeKind::Symlink { .. } => Err(Error::Invalid("it is a symbolic link")),
    }
}
