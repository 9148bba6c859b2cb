//! Reads and edits the rows that describe one volume's files. What they mean is `aenv_volume`'s to say.

use std::collections::BTreeMap;
use std::ops::Range;

use aenv_types::VolumeId;
use jiff::Timestamp;

use crate::database::{Statement, Target, Transaction, sql};
use crate::volume_edits::{name_as_text, name_from_text};
use crate::{Chunk, Edit, Inode, JournalEntry, ProjectCatalog, Result, Volume, nanoseconds, parse};

/// Edits must come between [`Self::begin`] or [`Self::create`], and [`Self::commit`].
pub struct VolumeRows {
    catalog: ProjectCatalog,
    volume: VolumeId,
    transaction: Option<Transaction>,
    edits: Vec<Edit>,
}

impl ProjectCatalog {
    /// The caller must have found the volume in this project.
    pub fn volume_rows(&self, volume: &VolumeId) -> VolumeRows {
        VolumeRows { catalog: self.clone(), volume: volume.clone(), transaction: None, edits: Vec::new() }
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

    /// Begins the transaction that makes the volume. Returns false if its name or its ID is taken.
    pub async fn create(&mut self, volume: &Volume, revision: u64) -> Result<bool> {
        self.transaction = Some(self.catalog.database.begin().await?);
        let insert =
            self.sql("INSERT INTO volumes VALUES ($1, $2, $3, $4, $5, $6, $7, 0) ON CONFLICT DO NOTHING");
        let insert =
            insert.bind(&self.catalog.project).bind(&volume.name).bind(nanoseconds(Timestamp::now()));
        insert.bind(volume.max_bytes).bind(volume.used_bytes).bind(revision).run(self.target()).await
    }

    pub async fn edit(&mut self, edit: Edit) -> Result<()> {
        edit.statement(&self.volume)?.run(self.target()).await?;
        self.edits.push(edit);
        Ok(())
    }

    /// See [`JournalEntry::since`].
    pub async fn set_journal_since(&mut self, revision: u64) -> Result<()> {
        let update = self.sql("UPDATE volumes SET journal_since = $2 WHERE id = $1");
        update.bind(revision).run(self.target()).await.map(drop)
    }

    /// When this returns, the edits survive a power cut. If the volume `has_journal`, they also wait in its outbox.
    pub async fn commit(&mut self, has_journal: bool) -> Result<()> {
        if has_journal {
            self.add_to_outbox().await?;
        }
        if let Some(transaction) = self.transaction.take() {
            transaction.commit().await?;
        }
        self.catalog.database.sync().await
    }

    async fn add_to_outbox(&mut self) -> Result<()> {
        let query = self
            .sql("SELECT name, revision, journal_since, max_bytes, used_bytes FROM volumes WHERE id = $1");
        let row: Option<(String, i64, i64, i64, i64)> = query.rows(self.target()).await?.pop();
        let (name, revision, since, max, used) = row.ok_or(sqlx::Error::RowNotFound)?;
        let [revision, since, max_bytes, used_bytes] = [revision, since, max, used].map(i64::unsigned_abs);
        let (project, edits) = (self.catalog.project.clone(), std::mem::take(&mut self.edits));
        let entry = JournalEntry {
            revision,
            since,
            at: Timestamp::now(),
            project,
            name,
            max_bytes,
            used_bytes,
            edits,
        };
        let insert = self.sql("INSERT INTO volume_outbox VALUES ($1, $2, $3)").bind(revision);
        insert.bind(serde_json::to_string(&entry)?).run(self.target()).await.map(drop)
    }

    /// Returns the oldest entries.
    pub async fn outbox(&mut self, limit: u32) -> Result<Vec<JournalEntry>> {
        let query = self.sql("SELECT record FROM volume_outbox WHERE volume = $1 ORDER BY revision LIMIT $2");
        query.bind(limit).records(self.target()).await
    }

    /// Deletes the entries up to and with `revision`.
    pub async fn clear_outbox(&mut self, revision: u64) -> Result<()> {
        let delete = self.sql("DELETE FROM volume_outbox WHERE volume = $1 AND revision <= $2");
        delete.bind(revision).run(self.target()).await.map(drop)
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

    pub async fn look_up(&mut self, directory: u64, name: &[u8]) -> Result<Option<Inode>> {
        let query = self.sql(
            "SELECT record FROM volume_inodes WHERE volume = $1 AND number = \
             (SELECT inode FROM volume_entries WHERE volume = $1 AND directory = $2 AND name = $3)",
        );
        Ok(query.bind(directory).bind(name_as_text(name)).records(self.target()).await?.pop())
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
            let name = name_from_text(&name);
            Ok((position.unsigned_abs(), name, serde_json::from_str(&record)?))
        };
        let rows = query.bind(directory).bind(position).bind(limit).rows(self.target()).await?;
        rows.into_iter().map(describe).collect()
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

    /// Returns the edits that would make some more of the rows: those after the row that `last` sets.
    pub async fn dump(&mut self, last: Option<&Edit>, limit: u32) -> Result<Vec<Edit>> {
        let (inode, entry, chunk) = match last {
            None => (0, (0, String::new()), (0, 0)),
            Some(Edit::Inode(number, _)) => (*number, (0, String::new()), (0, 0)),
            Some(Edit::Entry(directory, name, _)) => (u64::MAX, (*directory, name_as_text(name)), (0, 0)),
            Some(Edit::Chunk(inode, position, _)) => {
                (u64::MAX, (u64::MAX, String::new()), (*inode, *position))
            }
        };
        let query = self.sql(
            "SELECT record FROM volume_inodes WHERE volume = $1 AND number > $2 ORDER BY number LIMIT $3",
        );
        let inodes: Vec<Inode> = query.bind(inode).bind(limit).records(self.target()).await?;
        if !inodes.is_empty() {
            return Ok(inodes.into_iter().map(|inode| Edit::Inode(inode.number, Some(inode))).collect());
        }
        let query = self.sql(
            "SELECT directory, name, inode, position FROM volume_entries \
             WHERE volume = $1 AND (directory, name) > ($2, $3) ORDER BY directory, name LIMIT $4",
        );
        let entries: Vec<(i64, String, i64, i64)> =
            query.bind(entry.0).bind(entry.1).bind(limit).rows(self.target()).await?;
        if !entries.is_empty() {
            let edit = |(directory, name, inode, position): (i64, String, i64, i64)| {
                let target = (inode.unsigned_abs(), position.unsigned_abs());
                Edit::Entry(directory.unsigned_abs(), name_from_text(&name), Some(target))
            };
            return Ok(entries.into_iter().map(edit).collect());
        }
        let query = self.sql(
            "SELECT inode, position, object, length FROM volume_chunks \
             WHERE volume = $1 AND (inode, position) > ($2, $3) ORDER BY inode, position LIMIT $4",
        );
        let edit = |(inode, position, object, length): (i64, i64, String, i64)| {
            let chunk = Chunk { object: parse(object)?, length: length.unsigned_abs() };
            Ok(Edit::Chunk(inode.unsigned_abs(), position.unsigned_abs(), Some(chunk)))
        };
        query
            .bind(chunk.0)
            .bind(chunk.1)
            .bind(limit)
            .rows(self.target())
            .await?
            .into_iter()
            .map(edit)
            .collect()
    }

    fn sql(&self, text: &'static str) -> Statement {
        sql(text).bind(&self.volume)
    }

    fn target(&mut self) -> Target<'_> {
        self.transaction.as_mut().map_or(Target::Alone(&self.catalog.database), Target::Within)
    }
}
