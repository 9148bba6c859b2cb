//! Builds and their logs. One that succeeds leaves a template with the same ID, which outlives this record.

use aenv_store::{Id, Shape};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::{Database, Statement, sql};
use crate::{Catalog, Project, ProjectCatalog, Result, nanoseconds};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub id: Id,
    #[serde(default)]
    pub project: Project,
    /// Its name without a tag.
    pub family: String,
    /// What its template will be called.
    pub names: Vec<String>,
    pub shape: Shape,
    /// The disk grows until this much is free.
    pub free_disk_mib: Option<u32>,
    pub progress: Progress,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// The one that has started it, from a column of its own.
    #[serde(skip)]
    pub node: Option<Id>,
}

/// A place is a step's own, such as `line 12`, or else `base` or `finalize`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    /// For its client to say what to build.
    Waiting,
    Building {
        place: String,
    },
    Ready,
    Failed {
        place: String,
        message: String,
    },
}

impl Progress {
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ready | Self::Failed { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub at: Timestamp,
    pub text: String,
}

impl Catalog {
    /// This does nothing to one that has ended, or is another node's.
    pub async fn put_build(&self, build: &Build) -> Result<()> {
        sql("INSERT INTO builds VALUES ($1, $2, $3, $4, $5, $6, NULL) ON CONFLICT (id) DO UPDATE \
             SET record = $2, has_ended = $5 WHERE NOT builds.has_ended AND COALESCE(builds.node, $7) = $7")
        .bind(&build.id)
        .bind(serde_json::to_string(build)?)
        .bind(&build.family)
        .bind(nanoseconds(build.created_at))
        .bind(build.progress.has_ended())
        .bind(&build.project)
        .bind(&self.node)
        .run(&self.database)
        .await
        .map(drop)
    }

    /// This node's. In a cluster, one that waits is no node's.
    pub async fn unfinished_builds(&self) -> Result<Vec<Build>> {
        let query = sql("SELECT record, node FROM builds WHERE NOT has_ended AND (node = $1 OR NOT $2)");
        read(query.bind(&self.node).bind(self.is_shared()), &self.database).await
    }

    pub async fn forget_builds_before(&self, time: Timestamp) -> Result<()> {
        sql("DELETE FROM builds WHERE created_at < $1").bind(nanoseconds(time)).run(&self.database).await?;
        Ok(())
    }

    pub async fn extend_log(&self, build: &Id, lines: &[Line]) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        for line in lines {
            sql("INSERT INTO build_logs SELECT $1, COALESCE(MAX(position) + 1, 0), $2 FROM build_logs WHERE build = $1")
                .bind(build)
                .bind(serde_json::to_string(line)?)
                .run(&mut transaction)
                .await?;
        }
        transaction.commit().await
    }
}

impl ProjectCatalog {
    pub async fn build(&self, id: &Id) -> Result<Option<Build>> {
        let query = sql("SELECT record, node FROM builds WHERE project = $1 AND id = $2");
        Ok(read(query.bind(&self.project).bind(id), &self.database).await?.pop())
    }

    /// Makes it this node's to carry out, unless it has been started or has ended.
    pub async fn claim_build(&self, id: &Id) -> Result<Option<Build>> {
        let claim = sql(
            "UPDATE builds SET node = $3 WHERE project = $1 AND id = $2 AND node IS NULL AND NOT has_ended \
             RETURNING record, node",
        );
        Ok(read(claim.bind(&self.project).bind(id).bind(&self.node), &self.database).await?.pop())
    }

    /// Oldest first.
    pub async fn builds_of(&self, family: &str) -> Result<Vec<Build>> {
        let rows =
            sql("SELECT record, node FROM builds WHERE project = $1 AND family = $2 ORDER BY created_at");
        read(rows.bind(&self.project).bind(family), &self.database).await
    }

    pub async fn count_unfinished_builds(&self, since: Timestamp) -> Result<i64> {
        let count =
            sql("SELECT COUNT(*) FROM builds WHERE project = $1 AND created_at > $2 AND NOT has_ended");
        count.bind(&self.project).bind(nanoseconds(since)).value(&self.database).await
    }

    pub async fn log(&self, build: &Id, offset: u32, limit: u32) -> Result<Vec<Line>> {
        let rows = sql("SELECT build_logs.record FROM build_logs JOIN builds ON id = build \
             WHERE project = $1 AND build = $2 AND position >= $3 ORDER BY position LIMIT $4");
        let rows = rows.bind(&self.project).bind(build);
        rows.bind(offset).bind(limit).records(&self.database).await
    }
}

async fn read(query: Statement, database: &Database) -> Result<Vec<Build>> {
    query.records_with_node(database, |build: &mut Build| &mut build.node).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_log_is_read_from_any_offset_and_goes_with_its_build() {
        let (_directory, catalog) = crate::tests::open().await;
        let own = catalog.of(&Project::default());
        let (id, at) = (Id::random(), Timestamp::UNIX_EPOCH);
        let build = Build {
            id: id.clone(),
            project: Project::default(),
            family: "app".into(),
            names: vec![],
            shape: Shape::default(),
            free_disk_mib: None,
            progress: Progress::Waiting,
            created_at: at,
            updated_at: at,
            node: None,
        };
        catalog.put_build(&build).await.unwrap();
        let lines = ["a", "b\0", "c"].map(|text| Line { at, text: text.into() });
        for batch in lines.chunks(2) {
            catalog.extend_log(&id, batch).await.unwrap();
        }
        assert_eq!(own.log(&id, 1, 9).await.unwrap(), lines[1..]);
        let (started, again) =
            (own.claim_build(&id).await.unwrap().unwrap(), own.claim_build(&id).await.unwrap());
        assert_eq!((catalog.unfinished_builds().await.unwrap(), again), (vec![started], None));

        catalog.forget_builds_before(Timestamp::now()).await.unwrap();
        assert_eq!(own.log(&id, 0, 9).await.unwrap(), []);
    }
}
