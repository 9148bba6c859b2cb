//! The rows that describe one volume's files. What they mean is `aenv_volume`'s to say.

use std::collections::BTreeMap;
use std::ops::Range;

use aenv_types::{Id, VolumeId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::{Statement, Target, Transaction, sql};
use crate::{ProjectCatalog, Result, nanoseconds, parse};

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

#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub object: Id,
    pub length: u64,
}

impl Inode {
    pub fn is_directory(&self) -> bool {
        matches!(self.kind, InodeKind::Directory { .. })
    }

    pub(crate) fn put(&self, volume: &VolumeId) -> Result<Statement> {
        let put = sql("INSERT INTO volume_inodes VALUES ($1, $2, $3, $4) \
             ON CONFLICT (volume, number) DO UPDATE SET unnamed_at = $3, record = $4");
        let unnamed_at = if self.links == 0 { nanoseconds(self.changed) } else { 0 };
        Ok(put.bind(volume).bind(self.number).bind(unnamed_at).bind(serde_json::to_string(self)?))
    }
}

/// Changes must come between [`Self::begin`] and [`Self::commit`].
pub struct VolumeRows {
    catalog: ProjectCatalog,
    volume: VolumeId,
    transaction: Option<Transaction>,
}

impl ProjectCatalog {
    /// The caller must have found the volume in this project.
    pub fn volume_rows(&self, volume: &VolumeId) -> VolumeRows {
        VolumeRows { catalog: self.clone(), volume: volume.clone(), transaction: None }
    }
}

impl VolumeRows {
    /// Waits for other changes to the volume. Returns a number that is larger than any before, unless the volume is deleted.
    pub async fn begin(&mut self) -> Result<Option<u64>> {
        self.transaction = Some(self.catalog.database.begin().await?);
        let lock = self.sql(
            "UPDATE volumes SET revision = revision + 1 \
             WHERE id = $1 AND project = $2 AND name IS NOT NULL RETURNING revision",
        );
        Ok(lock.bind(&self.catalog.project).column(self.target()).await?.pop().map(i64::unsigned_abs))
    }

    /// When this returns, the changes survive a power cut.
    pub async fn commit(&mut self) -> Result<()> {
        if let Some(transaction) = self.transaction.take() {
            transaction.commit().await?;
        }
        self.catalog.database.sync().await
    }

    /// Adds to the bytes in use. Returns false if they grow beyond the volume's limit, or the project's beyond `quota`.
    pub async fn charge(&mut self, bytes: i64, quota: Option<u64>) -> Result<bool> {
        let update = self.sql(
            "UPDATE volumes SET used_bytes = used_bytes + $2 \
             WHERE id = $1 AND ($2 <= 0 OR $2 <= max_bytes - used_bytes)",
        );
        let fits = update.bind(bytes).run(self.target()).await?;
        let (Some(quota), Some(transaction), true) = (quota, &mut self.transaction, fits) else {
            return Ok(fits);
        };
        self.catalog.lock_storage_in(transaction).await?;
        Ok(self.catalog.sum(transaction).await? <= quota)
    }

    pub async fn inode(&mut self, number: u64) -> Result<Option<Inode>> {
        let query = self.sql("SELECT record FROM volume_inodes WHERE volume = $1 AND number = $2");
        Ok(query.bind(number).records(self.target()).await?.pop())
    }

    pub async fn put_inode(&mut self, inode: &Inode) -> Result<()> {
        inode.put(&self.volume)?.run(self.target()).await.map(drop)
    }

    pub async fn delete_inode(&mut self, number: u64) -> Result<()> {
        let delete = self.sql("DELETE FROM volume_inodes WHERE volume = $1 AND number = $2");
        delete.bind(number).run(self.target()).await.map(drop)
    }

    pub async fn look_up(&mut self, directory: u64, name: &[u8]) -> Result<Option<Inode>> {
        let query = self.sql(
            "SELECT record FROM volume_inodes WHERE volume = $1 AND number = \
             (SELECT inode FROM volume_entries WHERE volume = $1 AND directory = $2 AND name = $3)",
        );
        Ok(query.bind(directory).bind(as_text(name)).records(self.target()).await?.pop())
    }

    /// Lists the entries after `position`, each with its own position and its name.
    pub async fn entries(
        &mut self,
        directory: u64,
        position: u64,
        limit: u32,
    ) -> Result<Vec<(u64, Vec<u8>, Inode)>> {
        let query = self.sql(
            "SELECT position, name, \
             (SELECT record FROM volume_inodes WHERE volume = $1 AND number = inode) FROM volume_entries \
             WHERE volume = $1 AND directory = $2 AND position > $3 ORDER BY position LIMIT $4",
        );
        let describe = |(position, name, record): (i64, String, String)| {
            let name = name.chars().flat_map(u8::try_from).collect();
            Ok((position.unsigned_abs(), name, serde_json::from_str(&record)?))
        };
        let rows = query.bind(directory).bind(position).bind(limit).rows(self.target()).await?;
        rows.into_iter().map(describe).collect()
    }

    pub async fn add_entry(&mut self, directory: u64, name: &[u8], inode: u64, position: u64) -> Result<()> {
        let insert = self.sql("INSERT INTO volume_entries VALUES ($1, $2, $3, $4, $5)");
        insert
            .bind(directory)
            .bind(as_text(name))
            .bind(inode)
            .bind(position)
            .run(self.target())
            .await
            .map(drop)
    }

    pub async fn delete_entry(&mut self, directory: u64, name: &[u8]) -> Result<()> {
        let delete =
            self.sql("DELETE FROM volume_entries WHERE volume = $1 AND directory = $2 AND name = $3");
        delete.bind(directory).bind(as_text(name)).run(self.target()).await.map(drop)
    }

    pub async fn chunks(&mut self, inode: u64, positions: Range<u64>) -> Result<BTreeMap<u64, Chunk>> {
        let query = self.sql(
            "SELECT position, object, length FROM volume_chunks \
             WHERE volume = $1 AND inode = $2 AND position >= $3 AND position < $4",
        );
        let describe = |(position, object, length): (i64, String, i64)| {
            Ok((position.unsigned_abs(), Chunk { object: parse(object)?, length: length.unsigned_abs() }))
        };
        let rows = query.bind(inode).bind(positions.start).bind(positions.end).rows(self.target()).await?;
        rows.into_iter().map(describe).collect()
    }

    pub async fn put_chunk(
        &mut self,
        inode: u64,
        position: u64,
        Chunk { object, length }: &Chunk,
    ) -> Result<()> {
        let put = self.sql(
            "INSERT INTO volume_chunks VALUES ($1, $2, $3, $4, $5) \
             ON CONFLICT (volume, inode, position) DO UPDATE SET object = $4, length = $5",
        );
        put.bind(inode).bind(position).bind(object).bind(*length).run(self.target()).await.map(drop)
    }

    /// Deletes the chunks from `position` on, and returns their objects.
    pub async fn delete_chunks(&mut self, inode: u64, position: u64) -> Result<Vec<Id>> {
        let delete = self.sql(
            "DELETE FROM volume_chunks WHERE volume = $1 AND inode = $2 AND position >= $3 RETURNING object",
        );
        delete.bind(inode).bind(position).ids(self.target()).await
    }

    /// `to` must have none.
    pub async fn move_chunks(&mut self, from: u64, to: u64) -> Result<()> {
        let update = self.sql("UPDATE volume_chunks SET inode = $3 WHERE volume = $1 AND inode = $2");
        update.bind(from).bind(to).run(self.target()).await.map(drop)
    }

    fn sql(&self, text: &'static str) -> Statement {
        sql(text).bind(&self.volume)
    }

    fn target(&mut self) -> Target<'_> {
        self.transaction.as_mut().map_or(Target::Alone(&self.catalog.database), Target::Within)
    }
}

fn as_text(name: &[u8]) -> String {
    name.iter().copied().map(char::from).collect()
}
