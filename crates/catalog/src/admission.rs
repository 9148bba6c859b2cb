//! Admission under a project's quota.
//!
//! A sandbox or a template counts from its admission: first as a reservation, then as a record, and once while it is
//! both. Admissions take turns on the quota's row, so those of several nodes cannot overshoot either. A build's VM
//! counts for as long as its reservation lasts. Stored bytes are counted in `storage.rs`, and `leases.rs` lets a
//! cluster skip the turn.

use aenv_types::{Id, Shape};

use crate::database::{Transaction, sql};
use crate::leases::Kind;
use crate::{Error, Excess, ProjectCatalog, Quota, Reservation, Result, Usage};

#[derive(Clone, Copy, Debug)]
pub enum Demand {
    NewSandbox(Shape),
    Resume(Shape),
    Template,
    BuildVm(Shape),
}

impl ProjectCatalog {
    pub async fn usage(&self) -> Result<Usage> {
        let storage_mib = self.stored_bytes().await?.div_ceil(1 << 20).try_into().unwrap_or(i64::MAX);
        let mut transaction = self.database.begin().await?;
        let vms = self.count_vms(&mut transaction, false).await?;
        let sandboxes = sql(COUNT_SANDBOXES).bind(&self.project).bind(false).value(&mut transaction).await?;
        let templates = self.count(&mut transaction, COUNT_TEMPLATES).await?;
        transaction.commit().await.map(|()| Usage { sandboxes, templates, storage_mib, ..vms })
    }

    /// Returns the limit that `demand` would exceed now. This reserves nothing.
    pub async fn excess(&self, demand: Demand) -> Result<Option<Excess>> {
        let quota = self.quota().await?;
        let mut transaction = self.database.begin().await?;
        let used = self.count_with(&mut transaction, quota, demand).await?;
        transaction.commit().await.map(|()| self.find_excess(quota, used, demand))
    }

    /// Reserves room for `demand`. `subject` is the ID that the sandbox or template has, or will have.
    pub async fn reserve(
        &self,
        subject: &Id,
        demand: Demand,
    ) -> Result<std::result::Result<Reservation, Excess>> {
        let kind = match demand {
            Demand::NewSandbox(shape) => Some(Kind::of(shape, true)),
            Demand::Resume(shape) => Some(Kind::of(shape, false)),
            Demand::Template | Demand::BuildVm(_) => None,
        };
        let kind = kind.filter(|_| self.database.is_shared());
        // Most projects have no quota, and their starts need not wait for a write. A build's VM has no other
        // record, so it always gets a row.
        let is_build = matches!(demand, Demand::BuildVm(_));
        let quick = match kind {
            Some(kind) => self.admit_by_lease(kind).await?,
            None => (!is_build && self.quota().await? == Quota::default()).then(Reservation::default),
        };
        if let Some(reservation) = quick {
            return Ok(Ok(reservation));
        }

        let mut transaction = self.database.begin().await?;
        let lock = sql("UPDATE quotas SET record = record WHERE project = $1 RETURNING record");
        let quota = lock.bind(&self.project).records(&mut transaction).await?.pop().unwrap_or_default();
        if let Some(kind) = kind
            && let Some(reservation) = self.admit_by_headroom(kind, &mut transaction).await?
        {
            return transaction.commit().await.map(|()| Ok(reservation));
        }
        let shares_headroom = self.database.is_shared() && demand.shape().is_some();
        if shares_headroom {
            self.lock_headroom(&mut transaction).await?;
        }
        let used = self.count_with(&mut transaction, quota, demand).await?;
        if let Some(excess) = self.find_excess(quota, used, demand) {
            return transaction.commit().await.map(|()| Err(excess));
        }
        if shares_headroom {
            self.set_headroom(quota, used, &mut transaction).await?;
        }
        let (insert, delete) = match is_build {
            true => (INSERT_BUILD_VM, "DELETE FROM build_vms WHERE id = $1"),
            false => (INSERT_RESERVATION, "DELETE FROM reservations WHERE id = $1"),
        };
        let id = Id::random();
        let shape = demand.shape();
        // The guard exists before the row, so a caller who hangs up during the commit leaves no row behind.
        let reservation = Reservation::new(self.database.clone(), sql(delete).bind(&id));
        let insert = sql(insert)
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

    /// Counts what the project would have with `demand`. Sandboxes and templates are counted only if they have a limit,
    /// because there may be millions.
    async fn count_with(&self, transaction: &mut Transaction, quota: Quota, demand: Demand) -> Result<Usage> {
        let Some(Shape { vcpus, memory_mib, .. }) = demand.shape() else {
            let is_limited = quota.templates.is_some();
            let templates = if is_limited { self.count(transaction, COUNT_TEMPLATES).await? } else { 0 };
            return Ok(Usage { templates: templates + 1, ..Usage::default() });
        };
        let mut used = self.count_vms(transaction, true).await?;
        if quota.sandboxes.is_some() {
            used.sandboxes = sql(COUNT_SANDBOXES).bind(&self.project).bind(true).value(transaction).await?;
        }
        used.vcpus += i64::from(vcpus);
        used.memory_mib += i64::from(memory_mib);
        used.builds += i64::from(matches!(demand, Demand::BuildVm(_)));
        used.running += i64::from(matches!(demand, Demand::NewSandbox(_) | Demand::Resume(_)));
        used.sandboxes += i64::from(matches!(demand, Demand::NewSandbox(_)));
        Ok(used)
    }

    /// `used` includes `demand`.
    fn find_excess(&self, quota: Quota, used: Usage, demand: Demand) -> Option<Excess> {
        let mut excesses = Vec::new();
        let mut check = |what, limit: Option<u32>, used: i64, asked: u32| {
            if let Some(limit) = limit.filter(|limit| used > i64::from(*limit)) {
                excesses.push(Excess { project: self.project.clone(), what, limit, asked });
            }
        };
        match demand {
            Demand::Template => check("templates and snapshots", quota.templates, used.templates, 1),
            Demand::BuildVm(_) => check("running builds", quota.builds, used.builds, 1),
            _ => check("running sandboxes", quota.running, used.running, 1),
        }
        if let Some(Shape { vcpus, memory_mib, .. }) = demand.shape() {
            check("the vCPUs of running sandboxes and builds", quota.vcpus, used.vcpus, vcpus);
            let what = "the MiB of memory of running sandboxes and builds";
            check(what, quota.memory_mib, used.memory_mib, memory_mib);
        }
        if let Demand::NewSandbox(_) = demand {
            check("sandboxes, paused ones included", quota.sandboxes, used.sandboxes, 1);
        }
        excesses.into_iter().min_by_key(|excess| !excess.is_hopeless())
    }

    /// Counts the running sandboxes and build VMs, and sums their vCPUs and memory.
    async fn count_vms(&self, transaction: &mut Transaction, with_leases: bool) -> Result<Usage> {
        let sums = sql("SELECT COUNT(*), COUNT(build), CAST(COALESCE(SUM(vcpus), 0) AS BIGINT), \
             CAST(COALESCE(SUM(memory_mib), 0) AS BIGINT) FROM ( \
             SELECT id, id AS build, vcpus, memory_mib FROM build_vms WHERE project = $1 UNION \
             SELECT id, NULL, vcpus, memory_mib FROM sandboxes WHERE project = $1 AND is_paused = FALSE UNION \
             SELECT subject, NULL, vcpus, memory_mib FROM reservations WHERE project = $1 AND vcpus IS NOT NULL \
             AND ($2 OR id <> subject)) AS running");
        let (all, builds, vcpus, memory_mib): (i64, i64, i64, i64) =
            sums.bind(&self.project).bind(with_leases).rows(transaction).await?.pop().unwrap_or_default();
        Ok(Usage { running: all - builds, builds, vcpus, memory_mib, ..Usage::default() })
    }

    async fn count(&self, transaction: &mut Transaction, query: &'static str) -> Result<i64> {
        sql(query).bind(&self.project).value(transaction).await
    }
}

const INSERT_BUILD_VM: &str =
    "INSERT INTO build_vms (id, project, node, vcpus, memory_mib) VALUES ($1, $2, $3, $4, $5)";
const INSERT_RESERVATION: &str = "INSERT INTO reservations (id, project, node, vcpus, memory_mib, subject) VALUES ($1, $2, $3, $4, $5, $6)";
const COUNT_SANDBOXES: &str = "SELECT (SELECT COUNT(*) FROM sandboxes WHERE project = $1) + COUNT(*) FROM reservations \
    WHERE project = $1 AND vcpus IS NOT NULL AND ($2 OR id <> subject) \
    AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = subject)";
const COUNT_TEMPLATES: &str = "SELECT (SELECT COUNT(*) FROM templates WHERE project = $1) + COUNT(*) FROM reservations \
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
    use crate::Catalog;
    use crate::tests::{SANDBOX_V1, open};
    use aenv_types::Project;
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
        catalog.update_sandbox(&sandbox, None).await.unwrap();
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
        for (node, left) in [(aenv_types::NodeId::random(), 1), (catalog.node.clone(), 0)] {
            Catalog::open(&place.location, node).await.unwrap().forget_reservations().await.unwrap();
            assert_eq!(own.usage().await.unwrap().templates, left);
        }
    }
}
