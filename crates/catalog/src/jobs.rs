//! Builds that have been started: what each is to build, and which server process is working on it.
//!
//! A server that stops or reloads releases its jobs. So a job that still names another process was interrupted by a
//! crash, and the server that takes it over counts that.

use aenv_types::BuildId;

use crate::database::sql;
use crate::{Build, Catalog, ProjectCatalog, Result, parse};

/// A job that this node is running, or should take over.
#[derive(Debug, PartialEq)]
pub struct DueJob {
    pub build: BuildId,
    pub is_cancelled: bool,
    /// The job's present node: this one, or one that has left the cluster.
    node: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum JobState {
    Runnable {
        input: String,
        crashes: i64,
    },
    Cancelled,
    /// The build was started by release 0.1.0, which did not keep a build's input.
    InputLost,
}

impl Catalog {
    /// Lists the jobs that this node should be running. With `only`, the answer is about that build alone.
    pub async fn due_jobs(&self, only: Option<&BuildId>) -> Result<Vec<DueJob>> {
        let mut query = sql("SELECT id, build IS NOT NULL AND input IS NULL, node \
             FROM builds LEFT JOIN build_jobs ON build = id \
             WHERE NOT has_ended AND (node IS NOT NULL OR build IS NOT NULL) \
             AND (node = $1 OR NOT EXISTS (SELECT 1 FROM nodes WHERE nodes.id = builds.node))")
        .bind(&self.node);
        if let Some(build) = only {
            query.push(" AND id = ").push_value(build);
        }
        let rows = query.rows(&self.database).await?.into_iter();
        rows.map(|(build, is_cancelled, node)| Ok(DueJob { build: parse(build)?, is_cancelled, node }))
            .collect()
    }

    /// Makes the job this process's, unless its build has ended or another node was quicker.
    pub async fn take_job(&self, job: &DueJob) -> Result<Option<(Build, JobState)>> {
        let mut transaction = self.database.begin().await?;
        let claim = sql("UPDATE builds SET node = $2 WHERE id = $1 AND NOT has_ended \
             AND COALESCE(node, '') = COALESCE($3, '') RETURNING record");
        let claim = claim.bind(&job.build).bind(&self.node).bind(job.node.as_deref());
        let Some(build) = claim.records::<Build>(&mut transaction).await?.pop() else {
            return transaction.commit().await.map(|()| None);
        };
        let take = sql("UPDATE build_jobs SET run = $2, \
             crashes = crashes + CASE WHEN COALESCE(run, $2) = $2 THEN 0 ELSE 1 END \
             WHERE build = $1 RETURNING input, crashes");
        let state = match take.bind(&job.build).bind(&self.run).rows(&mut transaction).await?.pop() {
            Some((Some(input), crashes)) => JobState::Runnable { input, crashes },
            Some((None, _)) => JobState::Cancelled,
            None => JobState::InputLost,
        };
        transaction.commit().await?;
        Ok(Some((Build { node: Some(self.node.clone()), ..build }, state)))
    }

    /// Leaves this process's jobs to the next server, which then counts no crash.
    pub async fn release_jobs(&self) -> Result<()> {
        let release = sql("UPDATE build_jobs SET run = NULL WHERE run = $1").bind(&self.run);
        release.run(&self.database).await.map(drop)
    }
}

impl ProjectCatalog {
    /// Gives this node a job for the build, unless the build has been started or has ended.
    pub async fn add_job(&self, build: &BuildId, input: &str) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        let claim = sql("UPDATE builds SET node = $3 \
             WHERE project = $1 AND id = $2 AND node IS NULL AND NOT has_ended");
        if claim.bind(&self.project).bind(build).bind(&self.node).run(&mut transaction).await? {
            let insert = sql("INSERT INTO build_jobs (build, input, crashes) VALUES ($1, $2, 0) \
                 ON CONFLICT DO NOTHING");
            insert.bind(build).bind(input).run(&mut transaction).await?;
        }
        transaction.commit().await
    }

    /// Marks the job as cancelled. The server that has it, or takes it next, then ends the build. A build that was
    /// never started gets a job for that purpose.
    pub async fn cancel_job(&self, build: &BuildId) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        let claim = sql(
            "UPDATE builds SET node = COALESCE(node, $3) WHERE project = $1 AND id = $2 AND NOT has_ended",
        );
        if claim.bind(&self.project).bind(build).bind(&self.node).run(&mut transaction).await? {
            let erase = sql("INSERT INTO build_jobs (build, crashes) VALUES ($1, 0) \
                 ON CONFLICT (build) DO UPDATE SET input = NULL");
            erase.bind(build).run(&mut transaction).await?;
        }
        transaction.commit().await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::Progress;
    use crate::builds::tests::requested;
    use crate::tests::{another_node, open};
    use aenv_types::NodeId;

    async fn take(catalog: &Catalog) -> Option<JobState> {
        let job = catalog.due_jobs(None).await.unwrap().pop()?;
        Some(catalog.take_job(&job).await.unwrap()?.1)
    }

    fn runnable(crashes: i64) -> Option<JobState> {
        Some(JobState::Runnable { input: "plan".into(), crashes })
    }

    #[tokio::test]
    async fn a_crash_is_counted_and_a_reload_is_not() {
        let (_place, first) = open().await;
        let (build, next) = (requested(&first).await, || first.as_node(first.node.clone()));
        assert_eq!(take(&first).await, None, "it has not been started");
        for input in ["plan", "a repeat changes nothing"] {
            first.of(&build.project).add_job(&build.id, input).await.unwrap();
            assert_eq!(take(&first).await, runnable(0));
        }
        first.release_jobs().await.unwrap();
        assert_eq!(take(&next()).await, runnable(0));
        first.release_jobs().await.unwrap();
        assert_eq!(take(&next()).await, runnable(1));
    }

    #[tokio::test]
    async fn a_start_or_a_cancel_reaches_the_next_server_from_one_that_has_shut_down() {
        let (_place, old) = open().await;
        let (build, new) = (requested(&old).await, old.as_node(old.node.clone()));
        old.release_jobs().await.unwrap();
        old.of(&build.project).add_job(&build.id, "plan").await.unwrap();
        assert_eq!(take(&new).await, runnable(0));

        old.of(&"other".to_owned().try_into().unwrap()).cancel_job(&build.id).await.unwrap();
        assert_eq!(take(&new).await, runnable(0));
        old.of(&build.project).cancel_job(&build.id).await.unwrap();
        assert!(new.due_jobs(Some(&build.id)).await.unwrap()[0].is_cancelled);
        assert_eq!(take(&new).await, Some(JobState::Cancelled));

        new.put_build(&Build { progress: Progress::Ready, ..build }).await.unwrap();
        assert_eq!(sql("SELECT COUNT(*) FROM build_jobs").value::<i64>(&new.database).await.unwrap(), 0);
    }

    #[tokio::test]
    async fn a_single_node_keeps_its_jobs_under_a_new_id() {
        let directory = tempfile::tempdir().unwrap();
        let location = crate::Location::File(directory.path().join("db"));
        let old = Catalog::open(&location, NodeId::random()).await.unwrap();
        let build = requested(&old).await;
        old.of(&build.project).add_job(&build.id, "plan").await.unwrap();
        assert_eq!(take(&Catalog::open(&location, NodeId::random()).await.unwrap()).await, runnable(0));
    }

    #[tokio::test]
    async fn the_job_of_a_node_that_has_left_goes_to_one_other() {
        let (_place, leaver) = open().await;
        let (build, others) =
            (requested(&leaver).await, join_all([0; 4].map(|_| another_node(&leaver))).await);
        leaver.of(&build.project).add_job(&build.id, "plan").await.unwrap();
        assert_eq!(others[0].due_jobs(None).await.unwrap(), []);
        leaver.leave().await.unwrap();
        let job = others[0].due_jobs(None).await.unwrap().pop().unwrap();
        let taken = join_all(others.iter().map(|node| node.take_job(&job))).await;
        assert_eq!(taken.into_iter().filter_map(Result::unwrap).count(), 1);
    }
}
