//! What a volume's rows hold, and the edits that change them. Journals in the store have these as JSON.

use aenv_types::{Id, Project, VolumeId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::{Statement, sql};
use crate::{Result, nanoseconds};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inode {
    /// It is never used again.
    pub number: u64,
    pub kind: InodeKind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    /// How many names it has.
    pub links: u32,
    pub accessed: Timestamp,
    pub modified: Timestamp,
    pub changed: Timestamp,
    /// Identifies the request that last gave it a name, so that a repeat of that request succeeds too.
    pub named_by: Option<Id>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InodeKind {
    File,
    Directory { parent: u64 },
    Symlink { target: Vec<u8> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub object: Id,
    pub length: u64,
}

/// Each sets or deletes one row, so making it twice does no harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    Inode(u64, Option<Inode>),
    /// A directory and a name, and then an inode and a position.
    Entry(u64, Vec<u8>, Option<(u64, u64)>),
    /// An inode and a position.
    Chunk(u64, u64, Option<Chunk>),
}

/// One transaction's edits, and the volume as it was afterwards.
#[derive(Serialize, Deserialize)]
pub struct JournalEntry {
    pub revision: u64,
    /// The entries from this revision on describe all of the volume. With 0, none do yet.
    pub since: u64,
    pub at: Timestamp,
    pub project: Project,
    pub name: String,
    pub max_bytes: u64,
    pub used_bytes: u64,
    pub edits: Vec<Edit>,
}

impl Inode {
    pub fn is_directory(&self) -> bool {
        matches!(self.kind, InodeKind::Directory { .. })
    }
}

impl Edit {
    pub(crate) fn statement(&self, volume: &VolumeId) -> Result<Statement> {
        let sql = |text| sql(text).bind(volume);
        Ok(match self {
            Self::Inode(number, None) => {
                sql("DELETE FROM volume_inodes WHERE volume = $1 AND number = $2").bind(*number)
            }
            Self::Inode(number, Some(inode)) => {
                let put = sql("INSERT INTO volume_inodes VALUES ($1, $2, $3, $4) \
                     ON CONFLICT (volume, number) DO UPDATE SET unnamed_at = $3, record = $4");
                let unnamed_at = if inode.links == 0 { nanoseconds(inode.changed) } else { 0 };
                put.bind(*number).bind(unnamed_at).bind(serde_json::to_string(inode)?)
            }
            Self::Entry(directory, name, None) => {
                let delete =
                    sql("DELETE FROM volume_entries WHERE volume = $1 AND directory = $2 AND name = $3");
                delete.bind(*directory).bind(name_as_text(name))
            }
            Self::Entry(directory, name, Some((inode, position))) => {
                let put = sql("INSERT INTO volume_entries VALUES ($1, $2, $3, $4, $5) \
                     ON CONFLICT (volume, directory, name) DO UPDATE SET inode = $4, position = $5");
                put.bind(*directory).bind(name_as_text(name)).bind(*inode).bind(*position)
            }
            Self::Chunk(inode, position, None) => {
                let delete =
                    sql("DELETE FROM volume_chunks WHERE volume = $1 AND inode = $2 AND position = $3");
                delete.bind(*inode).bind(*position)
            }
            Self::Chunk(inode, position, Some(Chunk { object, length })) => {
                let put = sql("INSERT INTO volume_chunks VALUES ($1, $2, $3, $4, $5) \
                     ON CONFLICT (volume, inode, position) DO UPDATE SET object = $4, length = $5");
                put.bind(*inode).bind(*position).bind(object).bind(*length)
            }
        })
    }
}

pub(crate) fn name_as_text(name: &[u8]) -> String {
    name.iter().copied().map(char::from).collect()
}

pub(crate) fn name_from_text(text: &str) -> Vec<u8> {
    text.chars().flat_map(u8::try_from).collect()
}
