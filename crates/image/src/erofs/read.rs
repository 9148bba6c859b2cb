//! Reading back the tree of a filesystem that [`super::Writer`] wrote.

use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use aenv_layer::Source;

use super::*;
use crate::tree::{Attributes, Body, Directory, Leaf, Name, Node};

/// The files of the returned tree point into the image's layer number `layer`.
pub(crate) fn read_tree(filesystem: &dyn Source, layer: usize) -> io::Result<Directory> {
    let superblock = filesystem.read_range(SUPERBLOCK_AT, 128)?;
    let table_at = u64::from(u32::from_le_bytes(field(&superblock, 40))) * BLOCK;
    let table = filesystem.read_range(table_at, filesystem.size().saturating_sub(table_at))?;
    let mut reader = Reader { filesystem, table, layer, leaves: HashMap::new() };
    match reader.node(ROOT.into())? {
        Node::Directory(root) if superblock.starts_with(&MAGIC.to_le_bytes()) => Ok(root),
        _ => Err(malformed()),
    }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a converted layer in the store is malformed")
}

struct Reader<'a> {
    filesystem: &'a dyn Source,
    table: Vec<u8>,
    layer: usize,
    leaves: HashMap<u64, Rc<Leaf>>,
}

impl Reader<'_> {
    fn node(&mut self, number: u64) -> io::Result<Node> {
        let at = number.saturating_mul(SLOT as u64);
        let inode = self.table.read_range(at, INODE as u64)?;
        let [xattr_count, mode] = [2, 4].map(|at| u16::from_le_bytes(field(&inode, at)));
        let [block, uid, gid, nanoseconds] = [16, 24, 28, 40].map(|at| u32::from_le_bytes(field(&inode, at)));
        let size = u64::from_le_bytes(field(&inode, 8));
        let xattrs = self.table.read_range(at + INODE as u64, xattr::encoded_length(xattr_count))?;
        let mut xattrs = xattr::decode(&xattrs).ok_or_else(malformed)?;
        let mtime = (i64::from_le_bytes(field(&inode, 32)), nanoseconds);
        let attributes =
            Attributes { mode: mode & 0o7777, uid, gid, mtime, xattrs: xattr::unescape(&xattrs) };
        let content = || self.filesystem.read_range(u64::from(block) * BLOCK, size);

        let body = match (mode & !0o7777, block) {
            (DIRECTORY, _) => {
                let entries = entries(&content()?).ok_or_else(malformed)?;
                let children = entries.into_iter().map(|(name, number)| Ok((name, self.node(number)?)));
                return Ok(Node::Directory(Directory {
                    attributes,
                    children: children.collect::<io::Result<_>>()?,
                    implied: xattrs.contains_key(xattr::IMPLIED),
                    opaque: xattrs.contains_key(xattr::OPAQUE),
                }));
            }
            (CHAR_DEVICE, 0) => {
                return Ok(xattrs.remove(xattr::LINK_BELOW).map_or(Node::Whiteout, Node::LinkBelow));
            }
            (CHAR_DEVICE, device) => Body::CharDevice(device),
            (BLOCK_DEVICE, device) => Body::BlockDevice(device),
            (FILE, _) => Body::File { layer: self.layer, block, size },
            (SYMLINK, _) => Body::Symlink(content()?),
            (FIFO, _) => Body::Fifo,
            _ => return Err(malformed()),
        };
        Ok(Node::Leaf(
            self.leaves.entry(number).or_insert_with(|| Rc::new(Leaf { attributes, body })).clone(),
        ))
    }
}

fn entries(listing: &[u8]) -> Option<Vec<(Name, u64)>> {
    let name_at = |entry: &[u8]| usize::from(u16::from_le_bytes(field(entry, 8)));
    let mut entries = Vec::new();
    for block in listing.chunks(BLOCK_LENGTH) {
        let mut fixed = block.get(..name_at(block.get(..DIRENT)?))?.chunks_exact(DIRENT).peekable();
        while let Some(entry) = fixed.next() {
            let padded = block.get(name_at(entry)..fixed.peek().map_or(block.len(), |next| name_at(next)))?;
            let name = padded.split(|byte| *byte == 0).next()?;
            if !matches!(name, b"." | b"..") {
                entries.push((name.to_vec(), u64::from_le_bytes(field(entry, 0))));
            }
        }
    }
    Some(entries)
}
