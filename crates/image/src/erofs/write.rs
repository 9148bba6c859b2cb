//! Writing a filesystem into a draft layer.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use aenv_layer::{Draft, Layer};

use super::*;
use crate::tree::{Attributes, Body, Directory, Leaf, Node};
use crate::{Error, Result};

const CHUNK: usize = 1 << 20;
const LARGEST_LAYER: u64 = 256 << 30;

pub(crate) struct Writer {
    draft: Draft,
    next_block: u32,
}

/// An inode whose place in the table is settled.
struct Planned<'a> {
    node: &'a Node,
    number: u64,
    parent: u64,
    links: u32,
    /// Names with their types and inode numbers.
    entries: Vec<(&'a [u8], u16, u64)>,
}

impl Writer {
    pub(crate) fn create(scratch: &Path) -> Result<Self> {
        Ok(Self { draft: Draft::create(scratch)?, next_block: 1 })
    }

    /// Stores `size` bytes, which `fill` gives piece by piece. Returns their first block.
    pub(crate) fn append(&mut self, size: u64, mut fill: impl FnMut(&mut [u8]) -> Result<()>) -> Result<u32> {
        let (first, start) = (self.next_block, u64::from(self.next_block) * BLOCK);
        let end = Some(start.saturating_add(size)).filter(|end| *end <= LARGEST_LAYER);
        self.next_block = end
            .and_then(|end| end.div_ceil(BLOCK).try_into().ok())
            .ok_or_else(|| Error::OverLimit("a layer is over the limit of 256 GiB: split it".into()))?;
        for done in (0..size).step_by(CHUNK) {
            let length = usize::try_from(size - done).map_or(CHUNK, |left| left.min(CHUNK));
            let mut chunk = vec![0; length.next_multiple_of(BLOCK_LENGTH)];
            fill(&mut chunk[..length])?;
            self.draft.write_at(&chunk, start + done)?;
        }
        Ok(first)
    }

    /// Writes the metadata of `root`, whose files have been appended.
    pub(crate) fn finish(mut self, root: Directory) -> Result<Layer> {
        let root = Node::Directory(root);
        let inodes = plan(&root)?;
        let mut table = vec![0; usize::from(ROOT) * SLOT];
        for inode in &inodes {
            table.extend(self.encode(inode)?);
            table.resize(table.len().next_multiple_of(SLOT), 0);
        }
        let table_block = self.append_bytes(&table)?;

        let mut superblock = [
            &MAGIC.to_le_bytes()[..],
            &[0; 8],  // checksum and optional features
            &[12, 0], // block size as a power of two, and extension slots
            &ROOT.to_le_bytes(),
            &(inodes.len() as u64).to_le_bytes(),
            &[0; 12], // build time
            &self.next_block.to_le_bytes(),
            &table_block.to_le_bytes(),
        ]
        .concat();
        superblock.resize(512, 0);
        self.draft.write_at(&superblock, SUPERBLOCK_AT)?;
        Ok(self.draft.seal(u64::from(self.next_block) * BLOCK)?)
    }

    fn append_bytes(&mut self, mut bytes: &[u8]) -> Result<u32> {
        self.append(bytes.len() as u64, |buffer| Ok(std::io::Read::read_exact(&mut bytes, buffer)?))
    }

    fn encode(&mut self, inode: &Planned) -> Result<Vec<u8>> {
        let none = Attributes::default();
        let mut stored = |bytes: &[u8]| self.append_bytes(bytes).map(|block| (bytes.len() as u64, block));
        let (attributes, (size, block_or_device)) = match inode.node {
            Node::Directory(directory) => (&directory.attributes, stored(&listing(inode))?),
            Node::Whiteout | Node::LinkBelow(_) => (&none, (0, 0)),
            Node::Leaf(leaf) => match &leaf.body {
                Body::File { block, size, .. } => (&leaf.attributes, (*size, *block)),
                Body::Symlink(target) => (&leaf.attributes, stored(target)?),
                Body::CharDevice(device) | Body::BlockDevice(device) => (&leaf.attributes, (0, *device)),
                Body::Fifo => (&leaf.attributes, (0, 0)),
            },
        };
        let kind = kind(inode.node);
        let (xattrs, xattr_count) = xattr::encode(&xattr::of(inode.node))?;
        Ok([
            &1u16.to_le_bytes()[..], // the extended form, with content in consecutive blocks
            &xattr_count.to_le_bytes(),
            &(kind | if kind == SYMLINK { 0o777 } else { attributes.mode }).to_le_bytes(),
            &[0; 2],
            &size.to_le_bytes(),
            &block_or_device.to_le_bytes(),
            &inode.number.to_le_bytes()[..4],
            &attributes.uid.to_le_bytes(),
            &attributes.gid.to_le_bytes(),
            &attributes.mtime.0.to_le_bytes(),
            &attributes.mtime.1.to_le_bytes(),
            &inode.links.to_le_bytes(),
            &[0; 16],
            &xattrs,
        ]
        .concat())
    }
}

/// Numbers the inodes breadth first, which keeps a directory's children together.
fn plan(root: &Node) -> Result<Vec<Planned<'_>>> {
    let slots =
        |node| xattr::encode(&xattr::of(node)).map(|(bytes, _)| (INODE + bytes.len()).div_ceil(SLOT) as u64);
    let mut inodes =
        vec![Planned { node: root, number: ROOT.into(), parent: ROOT.into(), links: 2, entries: Vec::new() }];
    let mut next_number = u64::from(ROOT) + slots(root)?;
    let mut leaves: HashMap<*const Leaf, usize> = HashMap::new();

    for parent in 0.. {
        let Some(planned) = inodes.get(parent) else { break };
        let Node::Directory(directory) = planned.node else { continue };
        for (name, node) in &directory.children {
            let index = match node {
                Node::Leaf(leaf) => *leaves.entry(Rc::as_ptr(leaf)).or_insert(inodes.len()),
                _ => inodes.len(),
            };
            if index == inodes.len() {
                inodes.push(Planned {
                    node,
                    number: next_number,
                    parent: inodes[parent].number,
                    links: 0,
                    entries: Vec::new(),
                });
                next_number += slots(node)?;
            }
            let is_directory = u32::from(kind(node) == DIRECTORY);
            inodes[index].links += 1 + is_directory;
            inodes[parent].links += is_directory;
            let entry = (name.as_slice(), kind(node), inodes[index].number);
            inodes[parent].entries.push(entry);
        }
    }
    Ok(inodes)
}

fn kind(node: &Node) -> u16 {
    match node {
        Node::Directory(_) => DIRECTORY,
        Node::Whiteout | Node::LinkBelow(_) => CHAR_DEVICE,
        Node::Leaf(leaf) => match leaf.body {
            Body::File { .. } => FILE,
            Body::Symlink(_) => SYMLINK,
            Body::CharDevice(_) => CHAR_DEVICE,
            Body::BlockDevice(_) => BLOCK_DEVICE,
            Body::Fifo => FIFO,
        },
    }
}

/// A directory's content. Each block holds fixed-size entries and then their names; the kernel bisects by name.
fn listing(directory: &Planned) -> Vec<u8> {
    let mut entries = directory.entries.clone();
    entries.extend([(&b"."[..], DIRECTORY, directory.number), (b"..", DIRECTORY, directory.parent)]);
    entries.sort_unstable();

    let (mut bytes, mut rest) = (Vec::new(), entries.as_slice());
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|(name, ..)| {
            used += DIRENT + name.len();
            used <= BLOCK_LENGTH
        });
        let block;
        (block, rest) = rest.split_at(fitting.count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK_LENGTH), 0);
        let mut name_at = block.len() * DIRENT;
        for (name, kind, number) in block {
            let types = [FILE, DIRECTORY, CHAR_DEVICE, BLOCK_DEVICE, FIFO, 0, SYMLINK];
            let type_number =
                (1..).zip(types).find(|(_, known)| known == kind).map_or(0, |(number, _)| number);
            bytes.extend(number.to_le_bytes());
            bytes.extend(&name_at.to_le_bytes()[..2]);
            bytes.extend([type_number, 0]);
            name_at += name.len();
        }
        bytes.extend(block.iter().flat_map(|(name, ..)| *name));
    }
    bytes
}
