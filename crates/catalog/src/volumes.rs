//! Which volumes exist, and what is left of those that were deleted.

use aenv_types::{Id, Project, VolumeId};
use jiff::Timestamp;

use crate::database::{Database, Statement, sql};
use crate::{Catalog, ProjectCatalog, Result, nanoseconds, parse};

const SELECT: &str =
    "SELECT id, name, max_bytes, used_bytes FROM volumes WHERE project = $1 AND name IS NOT NULL";

#[derive(Clone, Debug)]
pub struct Volume {
    pub id: VolumeId,
    pub name: String,
    pub max_bytes: u64,
    pub used_bytes: u64,
}

/// A volume that may have objects in the store.
pub struct KnownVolume {
    pub id: VolumeId,
    pub project: Project,
    pub deleted_at: Option<Timestamp>,
    pub used_bytes: u64,
    /// See [`crate::JournalEntry::since`].
    pub journal_since: u64,
}

async fn read(query: Statement, database: &Database) -> Result<Vec<Volume>> {
    let describe = |(id, name, max, used): (String, String, i64, i64)| {
        Ok(Volume { id: parse(id)?, name, max_bytes: max.unsigned_abs(), used_bytes: used.unsigned_abs() })
    };
    query.rows(database).await?.into_iter().map(describe).collect()
}

impl ProjectCatalog {
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        let mut query = sql(SELECT).bind(&self.project);
        query.push(" ORDER BY name");
        read(query, &self.database).await
    }

    pub async fn volume(&self, id: &str) -> Result<Option<Volume>> {
        self.volume_with(" AND id = ", id).await
    }

    pub async fn volume_named(&self, name: &str) -> Result<Option<Volume>> {
        self.volume_with(" AND name = ", name).await
    }

    async fn volume_with(&self, condition: &'static str, value: &str) -> Result<Option<Volume>> {
        let mut query = sql(SELECT).bind(&self.project);
        query.push(condition).push_value(value);
        Ok(read(query, &self.database).await?.pop())
    }

    pub async fn set_volume_limit(&self, id: &VolumeId, max_bytes: u64) -> Result<()> {
        let update = sql("UPDATE volumes SET max_bytes = $3 WHERE project = $1 AND id = $2");
        update.bind(&self.project).bind(id).bind(max_bytes).run(&self.database).await.map(drop)
    }

    /// From now on nothing can change it. [`Catalog::purge_volume`] deletes its content.
    pub async fn delete_volume(&self, id: &VolumeId) -> Result<()> {
        let update = sql(
            "UPDATE volumes SET name = NULL, used_bytes = 0, changed_at = $3 WHERE project = $1 AND id = $2",
        );
        update.bind(&self.project).bind(id).bind(nanoseconds(Timestamp::now())).run(&self.database).await?;
        self.database.sync().await
    }
}

impl Catalog {
    pub async fn all_volumes(&self) -> Result<Vec<KnownVolume>> {
        let query = sql(
            "SELECT id, project, CASE WHEN name IS NULL THEN changed_at END, used_bytes, journal_since FROM volumes",
        );
        let describe = |(id, project, deleted_at, used, since): (String, String, Option<i64>, i64, i64)| {
            Ok(KnownVolume {
                id: parse(id)?,
                project: parse(project)?,
                deleted_at: deleted_at.and_then(|time| Timestamp::from_nanosecond(time.into()).ok()),
                used_bytes: used.unsigned_abs(),
                journal_since: since.unsigned_abs(),
            })
        };
        query.rows(&self.database).await?.into_iter().map(describe).collect()
    }

    /// Deletes some rows of a deleted volume. Returns the objects that they named, or `None` if no row was left.
    pub async fn purge_volume(&self, id: &VolumeId) -> Result<Option<Vec<Id>>> {
        for delete in [
            "DELETE FROM volume_inodes WHERE volume = $1 AND number IN \
             (SELECT number FROM volume_inodes WHERE volume = $1 ORDER BY number LIMIT 1000)",
            "DELETE FROM volume_entries WHERE volume = $1 AND (directory, name) IN \
             (SELECT directory, name FROM volume_entries WHERE volume = $1 LIMIT 1000)",
            "DELETE FROM volume_outbox WHERE volume = $1",
        ] {
            if sql(delete).bind(id).run(&self.database).await? {
                return Ok(Some(Vec::new()));
            }
        }
        let delete = sql("DELETE FROM volume_chunks WHERE object IN \
             (SELECT object FROM volume_chunks WHERE volume = $1 LIMIT 1000) RETURNING object");
        Ok(Some(delete.bind(id).ids(&self.database).await?).filter(|objects: &Vec<Id>| !objects.is_empty()))
    }

    pub async fn forget_volume(&self, id: &VolumeId) -> Result<()> {
        sql("DELETE FROM volumes WHERE id = $1 AND name IS NULL").bind(id).run(&self.database).await.map(drop)
    }

    /// Returns those of `objects` that a file has.
    pub async fn used_chunks(&self, objects: &[Id]) -> Result<Vec<Id>> {
        let mut query = sql("SELECT object FROM volume_chunks WHERE object");
        query.push_in(objects);
        query.ids(&self.database).await
    }

    /// Lists the uploads that have not grown since `time`, and have no name.
    pub async fn abandoned_uploads(&self, time: Timestamp) -> Result<Vec<(Project, VolumeId, u64)>> {
        let query = sql("SELECT project, volume, number FROM volume_inodes JOIN volumes ON id = volume \
             WHERE unnamed_at > 0 AND unnamed_at < $1 AND name IS NOT NULL");
        let describe = |(project, volume, number): (String, String, i64)| {
            Ok((parse(project)?, parse(volume)?, number.unsigned_abs()))
        };
        query.bind(nanoseconds(time)).rows(&self.database).await?.into_iter().map(describe).collect()
    }
}
