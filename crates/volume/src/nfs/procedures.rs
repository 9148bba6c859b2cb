//! Carries out a guest's calls.

use aenv_catalog::{Inode, InodeKind};
use aenv_types::Id;
use bytes::Bytes;
use nfs3_types::mount::{fhandle3, mountres3, mountres3_ok, mountstat3};
use nfs3_types::nfs3::nfsstat3::*;
use nfs3_types::nfs3::*;
use nfs3_types::rpc::{accept_stat_data, auth_flavor};
use nfs3_types::xdr_codec::{BoundedList, List, Opaque, Pack};

use super::call::{Call, Operation, Request};
use super::replies::{Reply, attributes, handle, known, parse_handle, status_of, transition};
use super::{Export, Server};
use crate::attributes::{EXECUTE, NewAttributes, READ, User, WRITE};
use crate::change::MAX_SIZE;
use crate::content::{self, CHUNK_SIZE};
use crate::filesystem::{MAX_NAME, ROOT};
use crate::names::Editor;
use crate::{Error, Filesystem, Result};

const MAX_TRANSFER: u32 = 1 << CHUNK_SIZE.ilog2();
const MAX_LISTING: u32 = 64 << 10;
/// The most that a listing has besides its entries, and the least that an entry takes.
const LISTING_OVERHEAD: u32 = 128;
const MIN_ENTRY: u32 = 28;
/// The positions of `.` and `..`. Stored positions start at 2, so the guest sees each one higher.
const DOTS: [(u64, &[u8]); 2] = [(1, b"."), (2, b"..")];

/// An outage gets no answer, so the guest sends the same call again. After `NFS3ERR_JUKEBOX` it would make a new call,
/// which would fail if this one has taken effect.
pub(super) async fn answer(server: &Server, call: Call) -> Option<Vec<u8>> {
    let success = || Reply::new(call.xid, accept_stat_data::SUCCESS);
    let reply = match call.request {
        None => Reply::new(call.xid, accept_stat_data::PROC_UNAVAIL),
        Some(Request::Null) => success(),
        Some(Request::Mount(path)) => success().and(&mount(server, &path)),
        Some(Request::Nfs(procedure, file, operation)) => match find(server, &file, &operation) {
            Err(status) => success().failure(procedure, status),
            Ok((export, number)) => {
                let filesystem = &export.filesystem;
                // Forks count their calls alike, so the sandbox is part of a call's identity.
                let identity = || {
                    [server.sandbox.as_str().as_bytes(), &call.xid.to_be_bytes(), &call.arguments].concat()
                };
                let request = operation.gives_name().then(|| Id::derived(&[&identity()]));
                let editor = Editor { filesystem, user: &call.user, request };
                let reply = success().and(&NFS3_OK);
                let outcome = match operation.is_change() {
                    true => change(server, editor, number, operation, reply).await,
                    false => query(server, export, &call.user, number, operation, reply).await,
                };
                match outcome {
                    Ok(reply) => reply,
                    Err(error) if error.is_outage() => return None,
                    Err(error) => success().failure(procedure, status_of(error)),
                }
            }
        },
    };
    Some(reply.finish())
}

impl Operation {
    fn gives_name(&self) -> bool {
        use Operation::*;
        matches!(self, Create { .. } | MakeDirectory(..) | Symlink { .. } | Rename { .. } | Link { .. })
    }

    fn is_change(&self) -> bool {
        self.gives_name() || matches!(self, Self::SetAttributes(_) | Self::Write { .. } | Self::Remove { .. })
    }
}

fn export<'a>(server: &'a Server, volume: &[u8]) -> Option<&'a Export> {
    server.exports.iter().find(|export| export.filesystem.id.as_str().as_bytes() == volume)
}

fn mount(server: &Server, path: &[u8]) -> mountres3<'static> {
    match path.strip_prefix(b"/").and_then(|volume| export(server, volume)) {
        Some(export) => mountres3::Ok(mountres3_ok {
            fhandle: fhandle3(handle(&export.filesystem.id, ROOT).data),
            auth_flavors: vec![auth_flavor::AUTH_UNIX as u32],
        }),
        None => mountres3::Err(mountstat3::MNT3ERR_NOENT),
    }
}

/// The guest can forge any handle, so this is what confines it to its own volumes.
fn find<'a>(
    server: &'a Server,
    file: &[u8],
    operation: &Operation,
) -> std::result::Result<(&'a Export, u64), nfsstat3> {
    let (volume, number) = parse_handle(file).ok_or(NFS3ERR_BADHANDLE)?;
    let export = export(server, volume).ok_or(NFS3ERR_STALE)?;
    match operation {
        _ if operation.is_change() && !export.is_writable => Err(NFS3ERR_ROFS),
        Operation::Rename { to, .. } | Operation::Link { to }
            if parse_handle(&to.0).is_none_or(|it| it.0 != volume) =>
        {
            Err(NFS3ERR_XDEV)
        }
        Operation::MakeNode => Err(NFS3ERR_NOTSUPP),
        _ => Ok((export, number)),
    }
}

/// No reply has a directory's attributes, so the guest asks for them again, and sees what others have changed too.
async fn change(
    server: &Server,
    editor: Editor<'_>,
    number: u64,
    operation: Operation,
    reply: Reply,
) -> Result<Reply> {
    let volume = &editor.filesystem.id;
    let unknown = wcc_data::default;
    let made = |inode: &Inode| CREATE3resok {
        obj: Nfs3Option::Some(handle(volume, inode.number)),
        obj_attributes: known(volume, inode),
        dir_wcc: unknown(),
    };
    let directory_of = |handle: &Bytes| parse_handle(handle).map_or(0, |(_, number)| number);
    Ok(match operation {
        Operation::SetAttributes(new) => {
            server.buffer.flush(volume, number).await?;
            reply.and(&transition(volume, Some(editor.set_attributes(number, &new).await?)))
        }
        Operation::Write { offset, is_stable, data } => {
            let count = u32::try_from(data.len()).unwrap_or(u32::MAX);
            let (verifier, inodes) =
                server.buffer.add(editor.filesystem, number, (offset, data), is_stable).await?;
            let committed = if is_stable { stable_how::FILE_SYNC } else { stable_how::UNSTABLE };
            reply.and(&WRITE3resok {
                file_wcc: transition(volume, inodes),
                count,
                committed,
                verf: writeverf3(verifier),
            })
        }
        Operation::Create { name, new, may_exist } => {
            let inode = match editor.make((number, &name), InodeKind::File, &new).await {
                // Another sandbox has just made it.
                Err(Error::Exists) if may_exist => {
                    let found =
                        editor.filesystem.look_up(&editor.filesystem.inode(number).await?, &name).await?;
                    let size = NewAttributes { size: new.size, ..Default::default() };
                    if new.size.is_some() {
                        editor.set_attributes(found.number, &size).await?[1].clone()
                    } else {
                        found
                    }
                }
                inode => inode?,
            };
            reply.and(&made(&inode))
        }
        Operation::MakeDirectory(name, new) => reply
            .and(&made(&editor.make((number, &name), InodeKind::Directory { parent: number }, &new).await?)),
        Operation::Symlink { name, target } => {
            let kind = InodeKind::Symlink { target: target.into() };
            reply.and(&made(&editor.make((number, &name), kind, &NewAttributes::default()).await?))
        }
        Operation::Remove { name, is_directory } => {
            match editor.remove((number, &name), is_directory).await {
                // The guest has just looked the name up. It is gone if this call is a repeat, whose first answer was lost.
                Ok(()) | Err(Error::NotFound) => reply.and(&unknown()),
                Err(error) => return Err(error),
            }
        }
        Operation::Rename { name, to } => {
            editor.rename((number, &name), (directory_of(&to.0), &to.1)).await?;
            reply.and(&RENAME3resok { fromdir_wcc: unknown(), todir_wcc: unknown() })
        }
        Operation::Link { to } => {
            server.buffer.flush(volume, number).await?;
            let inode = editor.link(number, (directory_of(&to.0), &to.1)).await?;
            reply.and(&LINK3resok { file_attributes: known(volume, &inode), linkdir_wcc: unknown() })
        }
        _ => return Err(Error::Invalid("it changes nothing")),
    })
}

async fn query(
    server: &Server,
    export: &Export,
    user: &User,
    number: u64,
    operation: Operation,
    reply: Reply,
) -> Result<Reply> {
    let filesystem = &export.filesystem;
    let volume = &filesystem.id;
    match operation {
        Operation::Commit => {
            let (verifier, inodes) = server.buffer.flush(volume, number).await?;
            return Ok(
                reply.and(&COMMIT3resok { file_wcc: transition(volume, inodes), verf: writeverf3(verifier) })
            );
        }
        Operation::Read { offset, count } => {
            server.buffer.flush(volume, number).await?;
            let (inode, data) = content::read(filesystem, number, offset, count.into()).await?;
            let count = u32::try_from(data.len()).unwrap_or(u32::MAX);
            let eof = offset.saturating_add(count.into()) >= inode.size;
            let file_attributes = known(volume, &inode);
            return Ok(reply.and(&READ3resok { file_attributes, count, eof, data: Opaque::borrowed(&data) }));
        }
        _ => {}
    }
    let inode = filesystem.inode(number).await?;
    let obj_attributes = known(volume, &inode);
    Ok(match (operation, &inode.kind) {
        (Operation::GetAttributes, _) => reply.and(&attributes(volume, &inode)),
        (Operation::LookUp(name), _) => {
            let found = filesystem.look_up(&inode, &name).await?;
            let (object, dir_attributes) = (handle(volume, found.number), obj_attributes);
            reply.and(&LOOKUP3resok { object, obj_attributes: known(volume, &found), dir_attributes })
        }
        (Operation::Access(asked), _) => {
            reply.and(&ACCESS3resok { obj_attributes, access: asked & rights(user, &inode) })
        }
        (Operation::ReadLink, InodeKind::Symlink { target }) => {
            reply.and(&READLINK3resok { symlink_attributes: obj_attributes, data: target[..].into() })
        }
        (Operation::List { position, max_bytes, has_attributes }, _) => {
            let room = max_bytes.min(MAX_LISTING).saturating_sub(LISTING_OVERHEAD);
            let (entries, is_all) = entries(filesystem, &inode, position, room / MIN_ENTRY + 1).await?;
            let reply = reply.and(&obj_attributes).and(&cookieverf3::default());
            if has_attributes {
                let describe = |(cookie, name, inode): Entry| entryplus3 {
                    fileid: inode.number,
                    name: name.into(),
                    cookie,
                    name_attributes: known(volume, &inode),
                    name_handle: Nfs3Option::Some(handle(volume, inode.number)),
                };
                let (entries, fit) = fitting(entries.into_iter().map(describe), room);
                reply.and(&dirlistplus3 { entries, eof: is_all && fit })
            } else {
                let describe =
                    |(cookie, name, inode): Entry| entry3 { fileid: inode.number, name: name.into(), cookie };
                let (entries, fit) = fitting(entries.into_iter().map(describe), room);
                reply.and(&dirlist3 { entries, eof: is_all && fit })
            }
        }
        (Operation::Usage, _) => {
            let usage = filesystem.describe().await?;
            let (tbytes, fbytes) = (usage.max_bytes, usage.max_bytes.saturating_sub(usage.used_bytes));
            let [tfiles, ffiles] = [tbytes, fbytes].map(|bytes| bytes / 4096);
            let (abytes, afiles) = (fbytes, ffiles);
            reply.and(&FSSTAT3resok {
                obj_attributes,
                tbytes,
                fbytes,
                abytes,
                tfiles,
                ffiles,
                afiles,
                invarsec: 0,
            })
        }
        (Operation::Limits, _) => reply.and(&FSINFO3resok {
            obj_attributes,
            rtmax: MAX_TRANSFER,
            rtpref: MAX_TRANSFER,
            rtmult: 4096,
            wtmax: MAX_TRANSFER,
            wtpref: MAX_TRANSFER,
            wtmult: 4096,
            dtpref: MAX_LISTING,
            maxfilesize: MAX_SIZE,
            time_delta: nfstime3 { seconds: 0, nseconds: 1 },
            properties: FSF3_LINK | FSF3_SYMLINK | FSF3_HOMOGENEOUS | FSF3_CANSETTIME,
        }),
        (Operation::PathLimits, _) => reply.and(&PATHCONF3resok {
            obj_attributes,
            linkmax: u32::MAX,
            name_max: MAX_NAME.try_into().unwrap_or(u32::MAX),
            no_trunc: true,
            chown_restricted: true,
            case_insensitive: false,
            case_preserving: true,
        }),
        _ => return Err(Error::Invalid("it is no symbolic link")),
    })
}

fn rights(user: &User, inode: &Inode) -> u32 {
    let changes = ACCESS3_MODIFY | ACCESS3_EXTEND | ACCESS3_DELETE;
    let all = [(READ, ACCESS3_READ), (WRITE, changes), (EXECUTE, ACCESS3_LOOKUP | ACCESS3_EXECUTE)];
    all.into_iter().filter(|(right, _)| user.may(*right, inode)).map(|(_, bits)| bits).sum()
}

/// A position, a name, and its inode.
type Entry = (u64, Vec<u8>, Inode);

/// Also says whether no entry follows.
async fn entries(
    filesystem: &Filesystem,
    directory: &Inode,
    after: u64,
    limit: u32,
) -> Result<(Vec<Entry>, bool)> {
    let mut all = Vec::new();
    for (position, name) in DOTS {
        if position > after {
            all.push((position, name.into(), filesystem.look_up(directory, name).await?));
        }
    }
    let stored = filesystem.rows().entries(directory.number, after.saturating_sub(1), limit).await?;
    let is_all = stored.len() < limit as usize;
    all.extend(stored.into_iter().map(|(position, name, inode)| (position + 1, name, inode)));
    Ok((all, is_all))
}

/// Also says whether all fit.
fn fitting<T: Pack>(mut entries: impl Iterator<Item = T>, room: u32) -> (List<T>, bool) {
    let mut list = BoundedList::new(room as usize);
    let fit = entries.all(|entry| list.try_push(entry).is_ok());
    (list.into_inner(), fit)
}
