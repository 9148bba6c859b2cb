//! Builds and their logs. A successful build leaves a template with the same ID, which outlives the build's record.

use aenv_types::{BuildId, NodeId, Project, Shape};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::{Database, Statement, sql};
use crate::prefilter::containing;
use crate::{Catalog, ProjectCatalog, Result, Window, nanoseconds};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub id: BuildId,
    pub project: Project,
    /// The build's name, without a tag.
    pub family: String,
    /// The names that its template will get.
    pub names: Vec<String>,
    pub shape: Shape,
    /// See [`aenv_types::Template::size`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<aenv_types::Size>,
    /// The disk grows until this much is free.
    pub free_disk_mib: Option<u32>,
    pub progress: Progress,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// The node that started the build. It is stored in a column of its own.
    #[serde(skip)]
    pub node: Option<NodeId>,
}

impl Build {
    /// Its place in a list.
    pub fn position(&self) -> (i64, String) {
        (nanoseconds(self.created_at), self.id.to_string())
    }
}

/// How far a build is. A `place` names a step, such as `line 12`, or is `base` or `finalize`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    /// The client has yet to say what to build.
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
    /// Adds or updates a build's record, unless the build has ended or belongs to another node.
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
        .await?;
        if build.progress.has_ended() {
            let forget = sql("DELETE FROM build_jobs \
                 WHERE build = $1 AND EXISTS (SELECT 1 FROM builds WHERE id = $1 AND has_ended)");
            forget.bind(&build.id).run(&self.database).await?;
        }
        Ok(())
    }

    pub async fn forget_builds_before(&self, time: Timestamp) -> Result<()> {
        let forget = sql("DELETE FROM builds WHERE created_at < $1").bind(nanoseconds(time));
        forget.run(&self.database).await.map(drop)
    }

    pub async fn extend_log(&self, build: &BuildId, lines: &[Line]) -> Result<()> {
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
    pub async fn build(&self, id: &BuildId) -> Result<Option<Build>> {
        let query = sql("SELECT record, node FROM builds WHERE project = $1 AND id = $2");
        Ok(read(query.bind(&self.project).bind(id), &self.database).await?.pop())
    }

    /// Lists a family's builds, oldest first.
    pub async fn builds_of(&self, family: &str) -> Result<Vec<Build>> {
        let rows =
            sql("SELECT record, node FROM builds WHERE project = $1 AND family = $2 ORDER BY created_at");
        read(rows.bind(&self.project).bind(family), &self.database).await
    }

    /// Lists the builds that have `search` in their family's name.
    pub async fn builds_in(&self, window: Window, search: &str) -> Result<Vec<Build>> {
        let query =
            sql("SELECT record, node FROM builds WHERE project = $1 AND lower(family) LIKE $2 ESCAPE '!'");
        read(window.finish(query.bind(&self.project).bind(containing(search)), "created_at"), &self.database)
            .await
    }

    /// Returns the builds of `families` that were requested after `time`, newest first, and at most 1000.
    pub async fn builds_since(&self, families: &[&str], time: Timestamp) -> Result<Vec<Build>> {
        let query = sql("SELECT record, node FROM builds WHERE project = $1 AND created_at > $2 AND family");
        let mut query = query.bind(&self.project).bind(nanoseconds(time));
        query.push_in(families.iter().copied());
        read(Window::newest(1000).finish(query, "created_at"), &self.database).await
    }

    /// A build that was never started counts only if it was requested after `since`.
    pub async fn count_unfinished_builds(&self, since: Timestamp) -> Result<i64> {
        let count = sql("SELECT COUNT(*) FROM builds \
             WHERE project = $1 AND NOT has_ended AND (created_at > $2 OR node IS NOT NULL)");
        count.bind(&self.project).bind(nanoseconds(since)).value(&self.database).await
    }

    pub async fn log(&self, build: &BuildId, offset: u32, limit: u32) -> Result<Vec<Line>> {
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
pub(crate) mod tests {
    use aenv_types::TemplateId;

    use super::*;

    pub(crate) async fn requested(catalog: &Catalog) -> Build {
        let build = Build {
            id: TemplateId::random(),
            project: Project::default(),
            family: "app".into(),
            names: vec![],
            shape: Shape::default(),
            size: None,
            free_disk_mib: None,
            progress: Progress::Waiting,
            created_at: Timestamp::now(),
            updated_at: Timestamp::now(),
            node: None,
        };
        catalog.put_build(&build).await.map(|()| build).unwrap()
    }

    #[tokio::test]
    async fn a_log_is_read_from_any_offset_and_goes_with_its_build() {
        let (_directory, catalog) = crate::tests::open().await;
        let own = catalog.of(&Project::default());
        let Build { id, created_at: at, .. } = requested(&catalog).await;
        let lines = ["a", "b\0", "c"].map(|text| Line { at, text: text.into() });
        for batch in lines.chunks(2) {
            catalog.extend_log(&id, batch).await.unwrap();
        }
        assert_eq!(own.log(&id, 1, 9).await.unwrap(), lines[1..]);

        catalog.forget_builds_before(Timestamp::now()).await.unwrap();
        assert_eq!(own.log(&id, 0, 9).await.unwrap(), []);
    }
}
