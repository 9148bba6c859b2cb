//! What each request does to an exported file.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use aenv_layer::Reach;
use rustix::io::Errno;

use super::abi::{self, Attributes, Channel, Operation, Reply, Request};
use crate::content::{Content, Kind};
use crate::lock;
use crate::requester::Requester;
use crate::workers::{Pending, Workers};

#[derive(Clone)]
pub(super) struct File {
    pub(super) content: Content,
    pub(super) size: u64,
}

impl File {
    fn is_memory(&self) -> bool {
        matches!(self.content.kind, Kind::Memory(_))
    }
}

pub(super) struct Files {
    pub(super) channel: Arc<Channel>,
    pub(super) by_inode: Mutex<HashMap<u64, File>>,
    pub(super) workers: Arc<Workers>,
}

impl Files {
    /// `buffer` is the calling thread's, for the bytes of a read.
    pub(super) fn answer(&self, request: Request<'_>, buffer: &mut Vec<u8>) {
        let Request { number, inode, thread, operation } = request;
        let reply = match (operation, self.file(inode)) {
            // The kernel expects no reply.
            (Operation::Forget, _) => return,
            (Operation::Read { offset, length }, Ok(file)) => {
                return self.read((number, thread), file, offset, length, buffer);
            }
            (Operation::Write { offset, data }, Ok(file)) => {
                return self.write((number, thread), file, offset, data);
            }
            (Operation::Lookup(name), _) => {
                let inode = str::from_utf8(name).ok().and_then(|name| name.parse().ok());
                let inode = inode.filter(|inode| *inode != abi::ROOT).ok_or(Errno::NOENT);
                inode.and_then(|inode| self.attributes(inode)).map(Reply::entry)
            }
            (Operation::SetAttributes, Ok(file)) if file.is_memory() => Err(Errno::ROFS),
            // Nothing changes. Firecracker sets a snapshot file's length to what it already is.
            (Operation::GetAttributes | Operation::SetAttributes, _) => {
                self.attributes(inode).map(Reply::attributes)
            }
            // Without this, each open would drop the pages that running VMs have mapped.
            (Operation::Open, Ok(file)) if file.is_memory() => {
                Ok(Reply::opened(abi::KEEP_CACHE | abi::NO_FLUSH))
            }
            // The layers' own files are cached already, and a write must arrive before it is acknowledged.
            (Operation::Open, Ok(_)) => Ok(Reply::opened(abi::DIRECT_IO | abi::NO_FLUSH)),
            // Every answered write is in its writable layer already.
            (Operation::FlushOrClose, _) => Ok(Reply::default()),
            (Operation::Statistics, _) => Ok(Reply::statistics()),
            (Operation::Allocate, _) => Err(Errno::OPNOTSUPP),
            (Operation::Init { .. } | Operation::Other, _) => Err(Errno::NOSYS),
            (_, Err(error)) => Err(error),
        };
        self.channel.answer(number, reply.as_ref().map(|reply| &*reply.0).map_err(|error| *error));
    }

    fn file(&self, inode: u64) -> Result<File, Errno> {
        lock(&self.by_inode).get(&inode).cloned().ok_or(Errno::NOENT)
    }

    /// A VMM can reach only the files in its own jail, so the modes need not restrict anyone.
    ///
    /// QEMU opens memory for writing, and a write would change the page cache that other VMs map before the daemon
    /// could refuse it. So memory is set-user-ID: before a write the kernel asks to clear that bit, which is refused.
    fn attributes(&self, inode: u64) -> Result<Attributes, Errno> {
        if inode == abi::ROOT {
            return Ok(Attributes { inode, size: 0, mode: libc::S_IFDIR | 0o700 });
        }
        let file = self.file(inode)?;
        let mode = if file.is_memory() { libc::S_ISUID | 0o666 } else { 0o666 };
        Ok(Attributes { inode, size: file.size, mode: libc::S_IFREG | mode })
    }

    fn read(&self, (number, thread): (u64, u32), file: File, offset: u64, length: u32, buffer: &mut Vec<u8>) {
        let length = length.min(u32::try_from(file.size.saturating_sub(offset)).unwrap_or(u32::MAX)) as usize;
        buffer.resize(length.max(buffer.len()), 0);
        let Err(obstacle) = file.content.read(Reach::Local, &mut buffer[..length], offset) else {
            return self.channel.answer(number, Ok(&buffer[..length]));
        };
        let requester = Requester { thread, fills_cache: file.is_memory() };
        let channel = self.channel.clone();
        let pending = Pending { content: file.content, offset, obstacle, requester };
        self.workers
            .read(pending, length, move |read| channel.answer(number, read.as_deref().map_err(errno)));
    }

    fn write(&self, (number, thread): (u64, u32), File { content, .. }: File, offset: u64, data: &[u8]) {
        let Reply(written) = Reply::written(data.len());
        let Err(obstacle) = content.write(Reach::Local, data, offset) else {
            return self.channel.answer(number, Ok(&written));
        };
        let pending =
            Pending { content, offset, obstacle, requester: Requester { thread, fills_cache: false } };
        let channel = self.channel.clone();
        self.workers.write(pending, data.to_vec(), move |outcome| {
            channel.answer(number, outcome.as_ref().map(|()| &*written).map_err(errno));
        });
    }
}

fn errno(error: &std::io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}
