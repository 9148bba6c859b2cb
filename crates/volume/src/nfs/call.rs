//! Reads a guest's calls. The library reads all that has a fixed size. For the rest it would allocate whatever length the
//! guest claims, so that is read here.

use bytes::{Buf, Bytes};
use jiff::Timestamp;
use nfs3_types::nfs3::{
    self, NFS_PROGRAM, Nfs3Option, createhow3, nfstime3, sattr3, set_atime, set_mtime, stable_how,
};
use nfs3_types::xdr_codec::Unpack;
use nfs3_types::{mount, rpc};

use crate::attributes::{NewAttributes, User};

const AUTH_UNIX: u32 = 1;
const MAX_GROUPS: u32 = 16;
const NOBODY: u32 = 65534;
const MOUNT_PROCEDURE: u32 = 1;

pub struct Call {
    pub(super) xid: u32,
    pub(super) user: User,
    /// It is `None` if this server lacks the procedure, or if its arguments are malformed.
    pub(super) request: Option<Request>,
    pub(super) arguments: Bytes,
}

pub(super) enum Request {
    Null,
    Mount(Bytes),
    /// Each has the handle that it starts with.
    Nfs(NFS_PROGRAM, Bytes, Operation),
}

pub(super) enum Operation {
    GetAttributes,
    SetAttributes(NewAttributes),
    LookUp(Bytes),
    Access(u32),
    ReadLink,
    Read { offset: u64, count: u32 },
    Write { offset: u64, is_stable: bool, data: Bytes },
    Create { name: Bytes, new: NewAttributes, may_exist: bool },
    MakeDirectory(Bytes, NewAttributes),
    Symlink { name: Bytes, target: Bytes },
    Remove { name: Bytes, is_directory: bool },
    Rename { name: Bytes, to: (Bytes, Bytes) },
    Link { to: (Bytes, Bytes) },
    List { position: u64, max_bytes: u32, has_attributes: bool },
    Commit,
    Usage,
    Limits,
    PathLimits,
    MakeNode,
}

impl Call {
    /// Returns `None` for what is no call.
    pub fn parse(message: Bytes) -> Option<Self> {
        let mut reader = Reader(message);
        let [xid, kind, rpc_version, program, version, procedure, flavor] =
            [(); 7].map(|()| reader.fixed::<u32>());
        let credentials = reader.opaque()?;
        let _verifier = (reader.fixed::<u32>()?, reader.opaque()?);
        if (kind?, rpc_version?) != (rpc::msg_type::CALL as u32, rpc::RPC_VERSION_2) {
            return None;
        }
        let user = match flavor? {
            AUTH_UNIX => Reader(credentials).user()?,
            _ => User { uid: NOBODY, gid: NOBODY, groups: Vec::new() },
        };
        let arguments = reader.0.clone();
        let request = match (program?, version?, procedure?) {
            (nfs3::PROGRAM, nfs3::VERSION, 0) | (mount::PROGRAM, mount::VERSION, 0) => Some(Request::Null),
            (mount::PROGRAM, mount::VERSION, MOUNT_PROCEDURE) => reader.opaque().map(Request::Mount),
            (nfs3::PROGRAM, nfs3::VERSION, number) => {
                number.try_into().ok().and_then(|it| reader.request(it))
            }
            _ => None,
        };
        Some(Self { xid: xid?, user, request, arguments })
    }
}

struct Reader(Bytes);

impl Reader {
    fn fixed<T: Unpack>(&mut self) -> Option<T> {
        T::unpack(&mut (&mut self.0).reader()).ok().map(|(value, _)| value)
    }

    fn opaque(&mut self) -> Option<Bytes> {
        let length = self.fixed::<u32>()? as usize;
        let padded = Some(length.next_multiple_of(4)).filter(|padded| *padded <= self.0.len())?;
        Some(self.0.split_to(padded).slice(..length))
    }

    fn user(mut self) -> Option<User> {
        let _stamp_and_machine = (self.fixed::<u32>()?, self.opaque()?);
        let (uid, gid, count) = (self.fixed()?, self.fixed()?, self.fixed::<u32>()?);
        Some(User {
            uid,
            gid,
            groups: (0..count.min(MAX_GROUPS)).map(|_| self.fixed()).collect::<Option<_>>()?,
        })
    }

    fn request(&mut self, procedure: NFS_PROGRAM) -> Option<Request> {
        use NFS_PROGRAM::*;
        let handle = self.opaque()?;
        let operation = match procedure {
            NFSPROC3_NULL => return None,
            NFSPROC3_GETATTR => Operation::GetAttributes,
            NFSPROC3_SETATTR => Operation::SetAttributes(attributes(self.fixed()?)),
            NFSPROC3_LOOKUP => Operation::LookUp(self.opaque()?),
            NFSPROC3_ACCESS => Operation::Access(self.fixed()?),
            NFSPROC3_READLINK => Operation::ReadLink,
            NFSPROC3_READ => Operation::Read { offset: self.fixed()?, count: self.fixed()? },
            NFSPROC3_WRITE => {
                let (offset, _count, how) = (self.fixed()?, self.fixed::<u32>()?, self.fixed()?);
                Operation::Write {
                    offset,
                    is_stable: !matches!(how, stable_how::UNSTABLE),
                    data: self.opaque()?,
                }
            }
            NFSPROC3_CREATE => {
                let name = self.opaque()?;
                let (new, may_exist) = match self.fixed()? {
                    createhow3::UNCHECKED(given) => (attributes(given), true),
                    createhow3::GUARDED(given) => (attributes(given), false),
                    // The guest sets the attributes next.
                    createhow3::EXCLUSIVE(_) => {
                        (NewAttributes { mode: Some(0o600), ..Default::default() }, false)
                    }
                };
                Operation::Create { name, new, may_exist }
            }
            NFSPROC3_MKDIR => Operation::MakeDirectory(self.opaque()?, attributes(self.fixed()?)),
            NFSPROC3_SYMLINK => {
                let (name, _attributes) = (self.opaque()?, self.fixed::<sattr3>()?);
                Operation::Symlink { name, target: self.opaque()? }
            }
            NFSPROC3_MKNOD => Operation::MakeNode,
            NFSPROC3_REMOVE => Operation::Remove { name: self.opaque()?, is_directory: false },
            NFSPROC3_RMDIR => Operation::Remove { name: self.opaque()?, is_directory: true },
            NFSPROC3_RENAME => {
                Operation::Rename { name: self.opaque()?, to: (self.opaque()?, self.opaque()?) }
            }
            NFSPROC3_LINK => Operation::Link { to: (self.opaque()?, self.opaque()?) },
            NFSPROC3_READDIR | NFSPROC3_READDIRPLUS => {
                let has_attributes = matches!(procedure, NFSPROC3_READDIRPLUS);
                let (position, _verifier, count) = (self.fixed()?, self.fixed::<u64>()?, self.fixed()?);
                Operation::List {
                    position,
                    max_bytes: if has_attributes { self.fixed()? } else { count },
                    has_attributes,
                }
            }
            NFSPROC3_FSSTAT => Operation::Usage,
            NFSPROC3_FSINFO => Operation::Limits,
            NFSPROC3_PATHCONF => Operation::PathLimits,
            NFSPROC3_COMMIT => Operation::Commit,
        };
        Some(Request::Nfs(procedure, handle, operation))
    }
}

fn attributes(sattr3 { mode, uid, gid, size, atime, mtime }: sattr3) -> NewAttributes {
    fn given<T: Unpack + nfs3_types::xdr_codec::Pack>(value: Nfs3Option<T>) -> Option<T> {
        if let Nfs3Option::Some(value) = value { Some(value) } else { None }
    }
    let time = |time: nfstime3| Timestamp::try_from(std::time::SystemTime::from(time)).ok();
    NewAttributes {
        mode: given(mode),
        uid: given(uid),
        gid: given(gid),
        size: given(size),
        accessed: match atime {
            set_atime::DONT_CHANGE => None,
            set_atime::SET_TO_SERVER_TIME => Some(None),
            set_atime::SET_TO_CLIENT_TIME(given) => Some(time(given)),
        },
        modified: match mtime {
            set_mtime::DONT_CHANGE => None,
            set_mtime::SET_TO_SERVER_TIME => Some(None),
            set_mtime::SET_TO_CLIENT_TIME(given) => Some(time(given)),
        },
    }
}
