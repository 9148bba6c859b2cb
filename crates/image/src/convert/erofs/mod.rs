//! EROFS, the guest kernel's read-only filesystem, in the plainest form it has: no compression, no inlining.
//!
//! Block 0 holds the superblock. Content follows in the order it arrives, then directories, then the inode table,
//! so a filesystem is written in one pass over a stream.

mod read;
mod write;
mod xattr;

use aenv_layer::field;

pub(crate) use self::read::Metadata;
pub(crate) use self::write::Writer;
pub(crate) use self::xattr::can_store as can_store_xattr;

pub(crate) const BLOCK: u64 = 4096;
const BLOCK_LENGTH: usize = 4096;
const SUPERBLOCK_AT: u64 = 1024;
const MAGIC: u32 = 0xE0F5_E1E2;
/// An inode's number is its position in the table, in these units.
const SLOT: usize = 32;
/// Not 0, because `readdir` skips entries with that number.
const ROOT: u16 = 1;
const INODE: usize = 64;
const DIRENT: usize = 12;
/// How much is copied at once.
const CHUNK: usize = 1 << 20;

const FIFO: u16 = 0o010_000;
const CHAR_DEVICE: u16 = 0o020_000;
const DIRECTORY: u16 = 0o040_000;
const BLOCK_DEVICE: u16 = 0o060_000;
const FILE: u16 = 0o100_000;
const SYMLINK: u16 = 0o120_000;
