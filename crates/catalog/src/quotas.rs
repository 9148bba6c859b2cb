//! What a project may have, and admission under that.
//!
//! A sandbox or a template counts from its admission: first as a reservation, then as a record, and once while it is
//! both. Admissions take turns on the quota's row, so those of several nodes cannot overshoot either. A build's VM
//! counts for as long as its reservation lasts. Stored bytes are counted in `storage.rs`.

use std::fmt;
use std::time::Duration;

use aenv_types::{Id, Project, Shape};
use serde::{Deserialize, Serialize};

use crate::database::{Database, Statement, Transaction, sql};
use crate::{Catalog, Error, ProjectCatalog, Result};

/// What is left out has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub running: Option<u32>,
    /// These two are of the running sandboxes and the builds' VMs together.
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Running or paused.
    pub sandboxes: Option<u32>,
    /// With snapshots.
    pub templates: Option<u32>,
    /// Those that are running a step. The others wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_mib: Option<u32>,
}

impl Quota {
    /// Layers, uploads and steps all serve to make templates, so a project that may have none may store nothing.
    pub fn storage_bytes(self) -> Option<u64> {
        if self.templates == Some(0) { Some(0) } else { self.storage_mib.map(|mib| u64::from(mib) << 20) }
    }
}

/// How much there is of each thing that a [`Quota`] limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub running: i64,
    pub vcpus: i64,
    pub memory_mib: i64,
    pub sandboxes: i64,
    pub templates: i64,
    pub builds: i64,
    pub storage_mib: i64,
}

#[derive(Clone, Copy, Debug)]
pub enum Demand {
    NewSandbox(Shape),
    Resume(Shape),
    Template,
    BuildVm(Shape),
}

/// The limit that a demand would pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Excess {
    project: Project,
    what: &'static str,
    limit: u32,
    asked: u32,
}

impl Excess {
    pub fn of_storage(project: &Project, quota: Quota, asked_bytes: u64) -> Self {
        let (what, limit) = match quota.templates {
            Some(0) => ("templates and snapshots", 0),
            _ => ("MiB of storage", quota.storage_mib.unwrap_or(u32::MAX)),
        };
        let asked = u32::try_from(asked_bytes.div_ceil(1 << 20)).unwrap_or(u32::MAX).max(1);
        Self { project: project.clone(), what, limit, asked }
    }

    /// Whether the demand would be too much even if the project had nothing else.
    pub fn is_hopeless(&self) -> bool {
        self.asked > self.limit
    }
}

impl fmt::Display for Excess {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "project {} has a quota of {} for {}", self.project, self.limit, self.what)
    }
}

/// Counts against a quota until it is dropped, by when its subject should have a record.
#[must_use]
pub struct Reservation {
    /// A sandbox or a template of a project without a quota needs none.
    row: Option<Row>,
}

struct Row {
    database: Database,
    id: Id,
    delete: Statement,
}

impl Reservation {
    /// For a sandbox that turns out to have another ID.
    pub async fn transfer(&self, subject: &Id) -> Result<()> {
        if let Some(Row { database, id, .. }) = &self.row {
            let update = sql("UPDATE reservations SET subject = $2 WHERE id = $1");
            update.bind(id).bind(subject).run(database).await?;
        }
        Ok(())
    }

    /// Unlike a drop, this normally has freed the room by the time it returns.
    pub async fn release(mut self) {
        if let Some(Row { database, delete, .. }) = &self.row
            && delete.clone().run(database).await.is_ok()
        {
            self.row = None;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (Some(Row { database, delete, .. }), Ok(runtime)) =
            (self.row.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        // If this node dies first, the row goes when it starts again or is expelled.
        runtime.spawn(async move {
            while delete.clone().run(&database).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }
}

impl Catalog {
    pub async fn set_quota(&self, project: &Project, quota: Quota) -> Result<()> {
        let change = match quota == Quota::default() {
            true => sql("DELETE FROM quotas WHERE project = $1").bind(project),
            false => {
                sql("INSERT INTO quotas VALUES ($1, $2) ON CONFLICT (project) DO UPDATE SET record = $2")
                    .bind(project)
                    .bind(serde_json::to_string(&quota)?)
            }
        };
        change.run(&self.database).await?;
        Ok(())
    }

    /// Those that this node's last server left.
    pub async fn forget_reservations(&self) -> Result<()> {
        for forget in ["DELETE FROM reservations WHERE node = $1", "DELETE FROM build_vms WHERE node = $1"] {
            sql(forget).bind(&self.node).run(&self.database).await?;
        }
        Ok(())
    }
}

impl ProjectCatalog {
    pub async fn quota(&self) -> Result<Quota> {
        let rows = sql("SELECT record FROM quotas WHERE project = $1").bind(&self.project);
        Ok(rows.records(&self.database).await?.pop().unwrap_or_default())
    }

    pub async fn usage(&self) -> Result<Usage> {
        let storage_mib = self.stored_bytes().await?.div_ceil(1 << 20).try_into().unwrap_or(i64::MAX);
        let mut transaction = self.database.begin().await?;
        let vms = self.count_vms(&mut transaction).await?;
        let sandboxes = self.count(&mut transaction, SANDBOXES).await?;
        let templates = self.count(&mut transaction, TEMPLATES).await?;
        transaction.commit().await.map(|()| Usage { sandboxes, templates, storage_mib, ..vms })
    }

    /// What would stand in the way of `demand` now. This reserves nothing.
    pub async fn excess(&self, demand: Demand) -> Result<Option<Excess>> {
        let (quota, mut transaction) = (self.quota().await?, self.database.begin().await?);
        let excess = self.find_excess(&mut transaction, quota, demand).await?;
        transaction.commit().await.map(|()| excess)
    }

    /// `subject` is the ID that the record has, or will have.
    pub async fn reserve(
        &self,
        subject: &Id,
        demand: Demand,
    ) -> Result<std::result::Result<Reservation, Excess>> {
        // Most projects have no quota, and their starts need not wait for a write. A build's VM has no other
        // record, so it always gets a row.
        let is_build = matches!(demand, Demand::BuildVm(_));
        if !is_build && self.quota().await? == Quota::default() {
            return Ok(Ok(Reservation { row: None }));
        }
        let mut transaction = self.database.begin().await?;
        let lock = sql("UPDATE quotas SET record = record WHERE project = $1 RETURNING record");
        let quota = lock.bind(&self.project).records(&mut transaction).await?.pop();
        if let Some(excess) = self.find_excess(&mut transaction, quota.unwrap_or_default(), demand).await? {
            return transaction.commit().await.map(|()| Err(excess));
        }
        let (id, shape) = (Id::random(), demand.shape());
        let (insert, delete) = match is_build {
            true => (
                sql(
                    "INSERT INTO build_vms (id, project, node, vcpus, memory_mib) VALUES ($1, $2, $3, $4, $5)",
                ),
                sql("DELETE FROM build_vms WHERE id = $1"),
            ),
            false => (
                sql("INSERT INTO reservations (id, project, node, vcpus, memory_mib, subject) \
                     VALUES ($1, $2, $3, $4, $5, $6)"),
                sql("DELETE FROM reservations WHERE id = $1"),
            ),
        };
        // Before the row, so that a caller who hangs up during the commit leaves none.
        let row = Row { database: self.database.clone(), id: id.clone(), delete: delete.bind(&id) };
        let reservation = Reservation { row: Some(row) };
        let insert = insert
            .bind(&id)
            .bind(&self.project)
            .bind(&self.node)
            .bind(shape.map(|shape| i64::from(shape.vcpus)))
            .bind(shape.map(|shape| i64::from(shape.memory_mib)));
        let insert = if is_build { insert } else { insert.bind(subject) };
        insert.run(&mut transaction).await.map_err(Error::unless_expelled)?;
        transaction.commit().await?;
        Ok(Ok(reservation))
    }

    /// Counts only what has a limit, since there may be millions of the rest.
    async fn find_excess(
        &self,
        transaction: &mut Transaction,
        quota: Quota,
        demand: Demand,
    ) -> Result<Option<Excess>> {
        let mut sums = Vec::new();
        if let Some(shape) = demand.shape() {
            let Usage { running, builds, vcpus, memory_mib, .. } = self.count_vms(transaction).await?;
            sums.extend([
                match demand {
                    Demand::BuildVm(_) => ("running builds", quota.builds, builds, 1),
                    _ => ("running sandboxes", quota.running, running, 1),
                },
                ("the vCPUs of running sandboxes and builds", quota.vcpus, vcpus, shape.vcpus),
                (
                    "the MiB of memory of running sandboxes and builds",
                    quota.memory_mib,
                    memory_mib,
                    shape.memory_mib,
                ),
            ]);
        }
        match (demand, quota.sandboxes, quota.templates) {
            (Demand::NewSandbox(_), limit @ Some(_), _) => {
                sums.push((
                    "sandboxes, paused ones included",
                    limit,
                    self.count(transaction, SANDBOXES).await?,
                    1,
                ));
            }
            (Demand::Template, _, limit @ Some(_)) => {
                sums.push(("templates and snapshots", limit, self.count(transaction, TEMPLATES).await?, 1));
            }
            _ => {}
        }
        let excesses = sums.into_iter().filter_map(|(what, limit, used, asked)| {
            let limit = limit.filter(|limit| used + i64::from(asked) > i64::from(*limit))?;
            Some(Excess { project: self.project.clone(), what, limit, asked })
        });
        Ok(excesses.min_by_key(|excess| !excess.is_hopeless()))
    }

    /// How many sandboxes and builds are running, and their vCPUs and memory.
    async fn count_vms(&self, transaction: &mut Transaction) -> Result<Usage> {
        let sums = sql("SELECT COUNT(*), COUNT(build), CAST(COALESCE(SUM(vcpus), 0) AS BIGINT), \
             CAST(COALESCE(SUM(memory_mib), 0) AS BIGINT) FROM ( \
             SELECT id, id AS build, vcpus, memory_mib FROM build_vms WHERE project = $1 UNION \
             SELECT id, NULL, vcpus, memory_mib FROM sandboxes WHERE project = $1 AND is_paused = FALSE UNION \
             SELECT subject, NULL, vcpus, memory_mib FROM reservations WHERE project = $1 AND vcpus IS NOT NULL \
             ) AS running");
        let (all, builds, vcpus, memory_mib): (i64, i64, i64, i64) =
            sums.bind(&self.project).rows(transaction).await?.pop().unwrap_or_default();
        Ok(Usage { running: all - builds, builds, vcpus, memory_mib, ..Usage::default() })
    }

    async fn count(&self, transaction: &mut Transaction, query: &'static str) -> Result<i64> {
        sql(query).bind(&self.project).value(transaction).await
    }
}

const SANDBOXES: &str = "SELECT (SELECT COUNT(*) FROM sandboxes WHERE project = $1) + COUNT(*) FROM reservations \
    WHERE project = $1 AND vcpus IS NOT NULL AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = subject)";
const TEMPLATES: &str = "SELECT (SELECT COUNT(*) FROM templates WHERE project = $1) + COUNT(*) FROM reservations \
    WHERE project = $1 AND vcpus IS NULL AND NOT EXISTS (SELECT 1 FROM templates WHERE id = subject)";

impl Demand {
    fn shape(self) -> Option<Shape> {
        match self {
            Self::NewSandbox(shape) | Self::Resume(shape) | Self::BuildVm(shape) => Some(shape),
            Self::Template => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::tests::{SANDBOX_V1, open};
    use aenv_types::{Sandbox, State};

    #[tokio::test]
    async fn a_sandbox_counts_once_from_its_admission_until_its_end() {
        let (_directory, catalog) = open().await;
        let sandbox: Sandbox = serde_json::from_str(SANDBOX_V1).unwrap();
        let (own, shape) = (catalog.of(&sandbox.project), sandbox.settings.shape);
        let quota = Quota { memory_mib: Some(2 * shape.memory_mib), sandboxes: Some(2), ..Quota::default() };
        catalog.set_quota(&sandbox.project, quota).await.unwrap();
        let reserve = async |id: &Id, demand| own.reserve(id, demand).await.unwrap();
        let another = async || reserve(&Id::random(), Demand::NewSandbox(shape)).await;

        let first = reserve(&sandbox.id, Demand::NewSandbox(shape)).await.unwrap();
        let running = Sandbox { state: State::Running { deadline: Timestamp::MAX }, ..sandbox.clone() };
        catalog.add_sandbox(&running).await.unwrap();
        let _second = another().await.unwrap();
        let usage = Usage { running: 2, vcpus: 2, memory_mib: 512, sandboxes: 2, ..Usage::default() };
        assert_eq!(own.usage().await.unwrap(), usage);
        assert!(!another().await.err().unwrap().is_hopeless());

        drop(first);
        catalog.update_sandbox(&sandbox).await.unwrap();
        while own.usage().await.unwrap().running == 2 {
            tokio::task::yield_now().await;
        }
        assert!(another().await.err().unwrap().to_string().contains("paused ones included"));
        let huge = Demand::NewSandbox(Shape { memory_mib: 513, ..shape });
        assert!(reserve(&Id::random(), huge).await.err().unwrap().is_hopeless());
        assert!(reserve(&sandbox.id, Demand::Resume(shape)).await.is_ok());
    }

    #[tokio::test]
    async fn a_builds_vm_shares_cpus_and_memory_with_sandboxes_and_is_no_sandbox() {
        let (_place, catalog) = open().await;
        let (own, shape) = (catalog.of(&Project::default()), Shape::default());
        let reserve = async |demand| own.reserve(&Id::random(), demand).await.unwrap();
        let build = reserve(Demand::BuildVm(shape)).await.unwrap();
        let quota = Quota { vcpus: Some(2), running: Some(1), builds: Some(1), ..Quota::default() };
        catalog.set_quota(own.project(), quota).await.unwrap();
        let usage = Usage { builds: 1, vcpus: 1, memory_mib: 1024, ..Usage::default() };
        assert_eq!(own.usage().await.unwrap(), usage);

        assert!(reserve(Demand::BuildVm(shape)).await.err().unwrap().to_string().contains("running builds"));
        assert!(reserve(Demand::NewSandbox(Shape { vcpus: 2, ..shape })).await.is_err());
        let _sandbox = reserve(Demand::NewSandbox(shape)).await.unwrap();
        build.release().await;
        std::mem::forget(reserve(Demand::BuildVm(shape)).await.unwrap());
        catalog.join(&()).await.unwrap();
        assert_eq!(own.usage().await.unwrap().builds, 1, "on a reload the old process still runs it");
        catalog.forget_reservations().await.unwrap();
        assert_eq!(own.usage().await.unwrap().builds, 0, "a server that starts forgets the last one's VMs");
    }

    #[tokio::test]
    async fn admissions_at_once_do_not_overshoot() {
        let (_place, catalog) = open().await;
        let (own, ids) = (catalog.of(&Project::default()), [(); 16].map(|()| Id::random()));
        catalog.set_quota(own.project(), Quota { templates: Some(3), ..Quota::default() }).await.unwrap();
        let outcomes =
            futures_util::future::join_all(ids.iter().map(|id| own.reserve(id, Demand::Template))).await;
        assert_eq!(outcomes.iter().filter(|outcome| outcome.as_ref().unwrap().is_ok()).count(), 3);
    }

    #[tokio::test]
    async fn a_node_that_starts_forgets_only_its_own_reservations() {
        let (place, catalog) = open().await;
        let own = catalog.of(&Project::default());
        catalog.set_quota(own.project(), Quota { templates: Some(1), ..Quota::default() }).await.unwrap();
        std::mem::forget(own.reserve(&Id::random(), Demand::Template).await.unwrap());
        for (node, left) in [(Id::random(), 1), (catalog.node.clone(), 0)] {
            Catalog::open(&place.location, node).await.unwrap().forget_reservations().await.unwrap();
            assert_eq!(own.usage().await.unwrap().templates, left);
        }
    }
}
