//! Owners, modes and times, and what they let a user do.

use aenv_catalog::{Inode, InodeKind};
use jiff::Timestamp;

use crate::{Error, Result};

pub(crate) const READ: u32 = 4;
pub(crate) const WRITE: u32 = 2;
pub(crate) const EXECUTE: u32 = 1;
const STICKY: u32 = 0o1000;
const SET_GROUP: u32 = 0o2000;

/// Whom a guest's kernel acts for. The default is root.
#[derive(Clone, Default)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
}

/// What is `None` stays as it is.
#[derive(Clone, Copy, Default)]
pub struct NewAttributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    /// `Some(None)` is the present time, which anyone who may write can set.
    pub accessed: Option<Option<Timestamp>>,
    pub modified: Option<Option<Timestamp>>,
}

impl User {
    /// `rights` are some of [`READ`], [`WRITE`] and [`EXECUTE`].
    pub(crate) fn may(&self, rights: u32, inode: &Inode) -> bool {
        let granted = match self.uid {
            0 => READ | WRITE | u32::from(inode.is_directory() || inode.mode & 0o111 != 0),
            uid if uid == inode.uid => inode.mode >> 6,
            _ if self.is_in(inode.gid) => inode.mode >> 3,
            _ => inode.mode,
        };
        granted & rights == rights
    }

    pub(crate) fn check_removal(&self, directory: &Inode, inode: &Inode) -> Result<()> {
        let is_allowed = directory.mode & STICKY == 0 || self.owns(directory) || self.owns(inode);
        is_allowed.then_some(()).ok_or(Error::NotOwner)
    }

    /// An inode with no name yet, for `directory`.
    pub(crate) fn new_inode(&self, number: u64, kind: InodeKind, directory: Option<&Inode>) -> Inode {
        let now = Timestamp::now();
        let inherited = directory.filter(|it| it.mode & SET_GROUP != 0).map(|it| it.gid);
        let (mode, size) = match &kind {
            InodeKind::File => (0o666, 0),
            InodeKind::Directory { .. } => (0o777, 0),
            InodeKind::Symlink { target } => (0o777, target.len() as u64),
        };
        let (uid, gid) = (self.uid, inherited.unwrap_or(self.gid));
        Inode {
            number,
            kind,
            mode,
            uid,
            gid,
            size,
            links: 0,
            accessed: now,
            modified: now,
            changed: now,
            named_by: None,
        }
    }

    /// Sets all but the size.
    pub(crate) fn set(&self, new: &NewAttributes, inode: &mut Inode) -> Result<()> {
        let is_given_away = new.uid.is_some_and(|uid| uid != inode.uid)
            || new.gid.is_some_and(|gid| gid != inode.gid && !(self.owns(inode) && self.is_in(gid)));
        let is_for_owner = new.mode.is_some() || new.accessed.flatten().or(new.modified.flatten()).is_some();
        if (is_given_away && self.uid != 0) || (is_for_owner && !self.owns(inode)) {
            return Err(Error::NotOwner);
        } else if !self.owns(inode) && !self.may(WRITE, inode) {
            return Err(Error::AccessDenied);
        }
        let now = Timestamp::now();
        inode.mode = new.mode.map_or(inode.mode, |mode| mode & 0o7777);
        inode.uid = new.uid.unwrap_or(inode.uid);
        inode.gid = new.gid.unwrap_or(inode.gid);
        inode.accessed = new.accessed.map_or(inode.accessed, |time| time.unwrap_or(now));
        inode.modified = new.modified.map_or(inode.modified, |time| time.unwrap_or(now));
        Ok(())
    }

    fn owns(&self, inode: &Inode) -> bool {
        self.uid == 0 || self.uid == inode.uid
    }

    fn is_in(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }
}

/// A new directory passes on its parent's group if the parent does.
pub(crate) fn inherit_mode(directory: &Inode, inode: &mut Inode) {
    if inode.is_directory() {
        inode.mode |= directory.mode & SET_GROUP;
    }
}
