//! Reading back the tree of a filesystem that [`super::Writer`] wrote.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use aenv_layer::{FileSource, Source};

use super::*;
use crate::Result;
use crate::convert::budget::{Meter, hash_entry};
use crate::convert::tree::{Attributes, Body, Directory, Leaf, Name, Node};

/// A local, sparse copy of a filesystem, which leaves out its files' content.
pub(crate) struct Metadata {
    copy: FileSource,
    table_at: u64,
}

impl Metadata {
    /// This waits for the store, so that [`Self::tree`] need not.
    pub(crate) fn fetch(filesystem: &dyn Source, scratch: &Path) -> io::Result<Self> {
        let superblock = filesystem.read_range(SUPERBLOCK_AT, 128)?;
        if !superblock.starts_with(&MAGIC.to_le_bytes()) {
            return Err(malformed());
        }
        let table_at = u64::from(u32::from_le_bytes(field(&superblock, 40))) * BLOCK;
        let root = filesystem.read_range(table_at + u64::from(ROOT) * SLOT as u64, INODE as u64)?;
        // The root's listing is the first thing after the files' content.
        let start = u64::from(u32::from_le_bytes(field(&root, 16))) * BLOCK;
        let copy = tempfile::tempfile_in(scratch)?;
        for at in (start..filesystem.size()).step_by(CHUNK) {
            copy.write_all_at(&filesystem.read_range(at, (filesystem.size() - at).min(CHUNK as u64))?, at)?;
        }
        Ok(Self { copy: FileSource::new(copy)?, table_at })
    }

    /// The files of the returned tree point into the image's layer number `layer`.
    pub(crate) fn tree(&self, layer: usize, meter: &mut Meter) -> Result<Directory> {
        match (Reader { metadata: self, layer, leaves: HashMap::new() }).node(ROOT.into(), meter)? {
            Node::Directory(root) => Ok(*root),
            _ => Err(malformed().into()),
        }
    }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a converted layer in the store is malformed")
}

struct Reader<'a> {
    metadata: &'a Metadata,
    layer: usize,
    /// The files that have several hard links, by inode number.
    leaves: HashMap<u64, Rc<Leaf>>,
}

impl Reader<'_> {
    fn node(&mut self, number: u64, meter: &mut Meter) -> Result<Node> {
        if let Some(leaf) = self.leaves.get(&number) {
            return Ok(Node::Leaf(leaf.clone()));
        }
        let Metadata { copy, table_at } = self.metadata;
        let at = table_at.saturating_add(number.saturating_mul(SLOT as u64));
        let inode = copy.read_range(at, INODE as u64)?;
        let [xattr_count, mode] = [2, 4].map(|at| u16::from_le_bytes(field(&inode, at)));
        let [block, uid, gid, nanoseconds, links] =
            [16, 24, 28, 40, 44].map(|at| u32::from_le_bytes(field(&inode, at)));
        let size = u64::from_le_bytes(field(&inode, 8));
        let xattrs = copy.read_range(at + INODE as u64, xattr::encoded_length(xattr_count))?;
        let mut xattrs = xattr::decode(&xattrs).ok_or_else(malformed)?;
        let mtime = (i64::from_le_bytes(field(&inode, 32)), nanoseconds);
        let attributes =
            Attributes { mode: mode & 0o7777, uid, gid, mtime, xattrs: xattr::unescape(&xattrs) };
        let content_at = u64::from(block) * BLOCK;

        let body = match (mode & !0o7777, block) {
            (DIRECTORY, _) => {
                let mut directory = Directory {
                    attributes,
                    children: Default::default(),
                    implied: xattrs.contains_key(xattr::IMPLIED),
                    opaque: xattrs.contains_key(xattr::OPAQUE),
                };
                drop(xattrs);
                for done in (0..size).step_by(BLOCK_LENGTH) {
                    let block = copy.read_range(content_at + done, BLOCK.min(size - done))?;
                    for (name, number) in entries(&block).ok_or_else(malformed)? {
                        directory.insert(&name, self.node(number, meter)?, meter)?;
                    }
                }
                return Ok(Node::Directory(directory.into()));
            }
            (CHAR_DEVICE, 0) => {
                return Ok(xattrs.remove(xattr::LINK_BELOW).map_or(Node::Whiteout, Node::LinkBelow));
            }
            (CHAR_DEVICE, device) => Body::CharDevice(device),
            (BLOCK_DEVICE, device) => Body::BlockDevice(device),
            (FILE, _) => Body::File { layer: self.layer, block, size },
            (SYMLINK, _) => Body::Symlink(copy.read_range(content_at, size)?),
            (FIFO, _) => Body::Fifo,
            _ => return Err(malformed().into()),
        };
        let leaf = Leaf::new(attributes, body, meter)?;
        if links > 1 {
            meter.charge(hash_entry::<u64, Rc<Leaf>>())?;
            self.leaves.insert(number, leaf.clone());
        }
        Ok(Node::Leaf(leaf))
    }
}

/// The names and inode numbers in one block of a directory's listing.
fn entries(block: &[u8]) -> Option<Vec<(Name, u64)>> {
    let name_at = |entry: &[u8]| usize::from(u16::from_le_bytes(field(entry, 8)));
    let mut entries = Vec::new();
    let mut fixed = block.get(..name_at(block.get(..DIRENT)?))?.chunks_exact(DIRENT).peekable();
    while let Some(entry) = fixed.next() {
        let padded = block.get(name_at(entry)..fixed.peek().map_or(block.len(), |next| name_at(next)))?;
        let name = padded.split(|byte| *byte == 0).next()?;
        if !matches!(name, b"." | b"..") {
            entries.push((name.to_vec(), u64::from_le_bytes(field(entry, 0))));
        }
    }
    Some(entries)
}
