//! Writing a filesystem into a writable layer.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use aenv_layer::{Layer, WritableLayer};

use super::*;
use crate::convert::budget::{Meter, allocation, hash_entry};
use crate::convert::sparse::Extent;
use crate::convert::tree::{Attributes, Body, Directory, Leaf, Node};
use crate::error::{Error, Result};

const MAX_LAYER: u64 = 256 << 30;

pub(crate) struct Writer {
    layer: WritableLayer,
    next_block: u32,
}

/// An inode that has been given its place in the table.
struct Planned<'a> {
    node: &'a Node,
    number: u64,
    parent: u64,
    links: u32,
    entries: Vec<Entry<'a>>,
}

/// A name in a directory, with its type and its inode's number.
type Entry<'a> = (&'a [u8], u16, u64);

impl Writer {
    pub(crate) fn create(scratch: &Path) -> Result<Self> {
        Ok(Self { layer: WritableLayer::create(scratch)?, next_block: 1 })
    }

    /// Stores `size` bytes, which `fill` gives piece by piece. Returns their first block.
    pub(crate) fn append(&mut self, size: u64, fill: impl FnMut(&mut [u8]) -> Result<()>) -> Result<u32> {
        let first = self.allocate(size)?;
        self.write(first, size, fill).map(|()| first)
    }

    /// Sets blocks aside for `size` bytes, and returns the first.
    pub(crate) fn allocate(&mut self, size: u64) -> Result<u32> {
        let first = self.next_block;
        let end = Some((u64::from(first) * BLOCK).saturating_add(size)).filter(|end| *end <= MAX_LAYER);
        self.next_block = end
            .and_then(|end| end.div_ceil(BLOCK).try_into().ok())
            .ok_or_else(|| Error::OverLimit("a layer is over the limit of 256 GiB: split it".into()))?;
        Ok(first)
    }

    /// Fills the blocks that were allocated from `first` on.
    pub(crate) fn write(
        &mut self,
        first: u32,
        size: u64,
        fill: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.write_padded(u64::from(first) * BLOCK, size, BLOCK_LENGTH, fill)
    }

    /// Fills one part of the blocks that were allocated from `first` on. What is never filled takes no room.
    pub(crate) fn write_extent(
        &mut self,
        first: u32,
        Extent { offset, length }: Extent,
        fill: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        const SECTOR: usize = 512;
        self.write_padded(u64::from(first) * BLOCK + offset, length, SECTOR, fill)
    }

    fn write_padded(
        &mut self,
        start: u64,
        size: u64,
        unit: usize,
        mut fill: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        for done in (0..size).step_by(CHUNK) {
            let length = usize::try_from(size - done).map_or(CHUNK, |left| left.min(CHUNK));
            let mut chunk = vec![0; length.next_multiple_of(unit)];
            fill(&mut chunk[..length])?;
            self.layer.write_at(&chunk, start + done)?;
        }
        Ok(())
    }

    /// Writes the directories, inodes and superblock. The files' blocks must be allocated already.
    pub(crate) fn write_tree(&mut self, root: Directory, meter: &mut Meter) -> Result<()> {
        let root = Node::Directory(root.into());
        let (inodes, table_length) = plan(&root, meter)?;
        let mut table = Vec::with_capacity(table_length);
        table.resize(usize::from(ROOT) * SLOT, 0);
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
        Ok(self.layer.write_at(&superblock, SUPERBLOCK_AT)?)
    }

    pub(crate) fn seal(mut self) -> Result<Layer> {
        Ok(self.layer.seal(u64::from(self.next_block) * BLOCK)?)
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

/// Numbers the inodes breadth first, which keeps a directory's children together. Also gives the length of their table.
///
/// It charges `meter` for all the memory that writing them takes.
fn plan<'a>(root: &'a Node, meter: &mut Meter) -> Result<(Vec<Planned<'a>>, usize)> {
    let length =
        |node| xattr::encode(&xattr::of(node)).map(|(bytes, _)| (INODE + bytes.len()).next_multiple_of(SLOT));
    let mut inodes =
        vec![Planned { node: root, number: ROOT.into(), parent: ROOT.into(), links: 2, entries: Vec::new() }];
    let mut table_length = usize::from(ROOT) * SLOT + length(root)?;
    let mut leaves: HashMap<*const Leaf, usize> = HashMap::new();
    let mut largest_listing = 0;

    for parent in 0.. {
        let Some(planned) = inodes.get(parent) else { break };
        let Node::Directory(directory) = planned.node else { continue };
        meter.charge(allocation(directory.children.len() * size_of::<Entry>()))?;
        inodes[parent].entries.reserve_exact(directory.children.len());
        // Listings are made one at a time, each from a sorted copy of its entries and in a vector that doubles.
        let listing = |name: &Vec<u8>| size_of::<Entry>() + 2 * (DIRENT + name.len());
        let listing: usize = directory.children.keys().map(listing).sum();
        meter.charge(listing.saturating_sub(largest_listing))?;
        largest_listing = largest_listing.max(listing);
        for (name, node) in &directory.children {
            let index = match node {
                Node::Leaf(leaf) if Rc::strong_count(leaf) > 1 => {
                    meter.charge(hash_entry::<*const Leaf, usize>())?;
                    *leaves.entry(Rc::as_ptr(leaf)).or_insert(inodes.len())
                }
                _ => inodes.len(),
            };
            if index == inodes.len() {
                let length = length(node)?;
                // `inodes` doubles as it grows.
                meter.charge(2 * size_of::<Planned>() + length)?;
                inodes.push(Planned {
                    node,
                    number: (table_length / SLOT) as u64,
                    parent: inodes[parent].number,
                    links: 0,
                    entries: Vec::new(),
                });
                table_length += length;
            }
            let is_directory = u32::from(kind(node) == DIRECTORY);
            inodes[index].links += 1 + is_directory;
            inodes[parent].links += is_directory;
            let entry = (name.as_slice(), kind(node), inodes[index].number);
            inodes[parent].entries.push(entry);
        }
    }
    Ok((inodes, table_length))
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
    let own = [(&b"."[..], DIRECTORY, directory.number), (b"..", DIRECTORY, directory.parent)];
    let mut entries = [&directory.entries[..], &own].concat();
    entries.sort_unstable();

    let mut bytes = Vec::new();
    let mut rest = entries.as_slice();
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
