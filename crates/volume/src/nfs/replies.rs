//! Writes replies, and the handles and attributes in them.

use aenv_catalog::{Inode, InodeKind};
use aenv_types::VolumeId;
use jiff::Timestamp;
use nfs3_types::nfs3::{
    NFS_PROGRAM, Nfs3Option, fattr3, ftype3, nfs_fh3, nfsstat3, nfstime3, post_op_attr, specdata3, wcc_attr,
    wcc_data,
};
use nfs3_types::rpc::{accept_stat_data, accepted_reply, fragment_header, msg_type, opaque_auth, reply_stat};
use nfs3_types::xdr_codec::{Opaque, Pack};

use crate::Error;

/// A reply, with the header of its only fragment.
pub(super) struct Reply(Vec<u8>);

impl Reply {
    pub(super) fn new(xid: u32, reply_data: accept_stat_data) -> Self {
        let accepted = accepted_reply { verf: opaque_auth::default(), reply_data };
        Self(vec![0; 4])
            .and(&xid)
            .and(&(msg_type::REPLY as u32))
            .and(&(reply_stat::MSG_ACCEPTED as u32))
            .and(&accepted)
    }

    pub(super) fn and(mut self, part: &impl Pack) -> Self {
        self.0.reserve(part.packed_size());
        part.pack(&mut self.0).expect("no part is too long for its length field");
        self
    }

    /// A failure has the attributes of some files, and may leave each of them out.
    pub(super) fn failure(self, procedure: NFS_PROGRAM, status: nfsstat3) -> Self {
        use NFS_PROGRAM::*;
        let left_out = match procedure {
            NFSPROC3_NULL | NFSPROC3_GETATTR => 0,
            NFSPROC3_LOOKUP | NFSPROC3_ACCESS | NFSPROC3_READLINK | NFSPROC3_READ | NFSPROC3_READDIR
            | NFSPROC3_READDIRPLUS | NFSPROC3_FSSTAT | NFSPROC3_FSINFO | NFSPROC3_PATHCONF => 1,
            NFSPROC3_SETATTR | NFSPROC3_WRITE | NFSPROC3_CREATE | NFSPROC3_MKDIR | NFSPROC3_SYMLINK
            | NFSPROC3_MKNOD | NFSPROC3_REMOVE | NFSPROC3_RMDIR | NFSPROC3_COMMIT => 2,
            NFSPROC3_LINK => 3,
            NFSPROC3_RENAME => 4,
        };
        (0..left_out).fold(self.and(&status), |reply, _| reply.and(&false))
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        let length = u32::try_from(self.0.len() - 4).expect("a reply has at most a chunk");
        self.0[..4].copy_from_slice(&fragment_header::new(length, true).into_xdr_buf());
        self.0
    }
}

pub(super) fn status_of(error: Error) -> nfsstat3 {
    use nfsstat3::*;
    match error {
        Error::NotFound => NFS3ERR_NOENT,
        Error::Stale => NFS3ERR_STALE,
        Error::Exists => NFS3ERR_EXIST,
        Error::NotDirectory => NFS3ERR_NOTDIR,
        Error::IsDirectory => NFS3ERR_ISDIR,
        Error::NotEmpty => NFS3ERR_NOTEMPTY,
        Error::NameTooLong => NFS3ERR_NAMETOOLONG,
        Error::Invalid(_) => NFS3ERR_INVAL,
        Error::AccessDenied => NFS3ERR_ACCES,
        Error::NotOwner => NFS3ERR_PERM,
        Error::OverQuota => NFS3ERR_DQUOT,
        Error::Store(cause) if aenv_store::is_disk_full(&cause) => NFS3ERR_NOSPC,
        Error::Catalog(_) | Error::Store(_) => {
            tracing::error!("a volume is damaged: {error}");
            NFS3ERR_IO
        }
    }
}

/// Guests keep handles in their snapshots, so their layout is a stored format.
const HANDLE_VERSION: u8 = 1;

pub(super) fn handle(volume: &VolumeId, number: u64) -> nfs_fh3 {
    nfs_fh3 {
        data: Opaque::owned([&[HANDLE_VERSION], volume.as_str().as_bytes(), &number.to_be_bytes()].concat()),
    }
}

pub(super) fn parse_handle(handle: &[u8]) -> Option<(&[u8], u64)> {
    handle
        .strip_prefix(&[HANDLE_VERSION])?
        .split_last_chunk()
        .map(|(volume, number)| (volume, u64::from_be_bytes(*number)))
}

pub(super) fn attributes(volume: &VolumeId, inode: &Inode) -> fattr3 {
    fattr3 {
        type_: match inode.kind {
            InodeKind::File => ftype3::NF3REG,
            InodeKind::Directory { .. } => ftype3::NF3DIR,
            InodeKind::Symlink { .. } => ftype3::NF3LNK,
        },
        mode: inode.mode,
        // To `find`, a directory with one link is one that does not count its subdirectories.
        nlink: inode.links,
        uid: inode.uid,
        gid: inode.gid,
        size: inode.size,
        used: inode.size,
        rdev: specdata3 { specdata1: 0, specdata2: 0 },
        fsid: volume.as_str().get(..16).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0),
        fileid: inode.number,
        atime: time(inode.accessed),
        mtime: time(inode.modified),
        ctime: time(inode.changed),
    }
}

pub(super) fn known(volume: &VolumeId, inode: &Inode) -> post_op_attr {
    Nfs3Option::Some(attributes(volume, inode))
}

/// If the file was as the guest knew it, this lets the guest keep its cache.
pub(super) fn transition(volume: &VolumeId, inodes: Option<[Inode; 2]>) -> wcc_data {
    let Some([old, new]) = inodes else { return wcc_data::default() };
    let before = wcc_attr { size: old.size, mtime: time(old.modified), ctime: time(old.changed) };
    wcc_data { before: Nfs3Option::Some(before), after: known(volume, &new) }
}

fn time(time: Timestamp) -> nfstime3 {
    std::time::SystemTime::from(time).try_into().unwrap_or_default()
}
