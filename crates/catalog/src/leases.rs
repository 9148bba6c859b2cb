//! Admission in a cluster without a turn on the quota's row.
//!
//! A node **leases** a block of reservations from the project's headroom, in one statement, and admits sandboxes against
//! those for [`CACHE_TIME`]. Each is an ordinary reservation, so whoever counts the project's use counts it too. A project
//! that is near its quota gets no lease, and `admission.rs` then counts exactly.

use std::sync::Arc;
use std::time::Duration;

use aenv_sync::InUse;
use aenv_types::{Id, Project, Shape};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::database::{Statement, Transaction, sql};
use crate::{CACHE_TIME, Error, ProjectCatalog, Quota, Reservation, Result, Usage};

const MAX_BLOCK: u32 = 64;
/// A lease is given only if the headroom is this many times as large, so that unused ones rarely keep a sandbox out.
const MARGIN: u32 = 32;
/// A grant that has timed out while it waited for a lock may still commit, so its rows are deleted only after this.
const LATE_COMMIT: Duration = Duration::from_secs(30);

/// What a lease is good for: sandboxes of one size, which are new or else resume.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    vcpus: u32,
    memory_mib: u32,
    is_new: bool,
}

impl Kind {
    pub(crate) fn of(Shape { vcpus, memory_mib, .. }: Shape, is_new: bool) -> Self {
        Self { vcpus, memory_mib, is_new }
    }
}

#[derive(Default)]
pub(crate) struct Leases(InUse<(Project, Kind), Mutex<Option<Lease>>>);

struct Lease {
    until: Instant,
    /// `None` if the project has no quota.
    size: Option<u32>,
    used: u32,
    rows: Reservation,
}

impl Lease {
    fn admit(&mut self) -> Option<Reservation> {
        (Instant::now() < self.until && self.size.is_none_or(|size| self.used < size)).then(|| {
            self.used += 1;
            self.rows.clone()
        })
    }
}

impl ProjectCatalog {
    /// Returns `None` if the project may be near its quota.
    pub(crate) async fn admit_by_lease(&self, kind: Kind) -> Result<Option<Reservation>> {
        let shared = self.leases.0.get_or((self.project.clone(), kind), Arc::default);
        let mut current = shared.lock().await;
        if let Some(reservation) = current.as_mut().and_then(Lease::admit) {
            return Ok(Some(reservation));
        }
        // Blocks grow with the demand.
        let size = current.take().map_or(1, |last| last.used.saturating_mul(2).min(MAX_BLOCK));
        let (until, block) = (Instant::now() + CACHE_TIME, Id::random());
        let (grant, rows, database) =
            (self.grant(&block, kind, size), self.guard(&block), self.database.clone());
        // In a task of its own, so that a caller who hangs up leaves no rows behind.
        let granting = tokio::spawn(async move {
            match grant.rows::<(bool, bool)>(&database).await {
                Ok(granted) => Ok((granted, rows)),
                Err(error) => {
                    tokio::spawn(async move { (sleep(LATE_COMMIT).await, rows) });
                    Err(error.unless_expelled())
                }
            }
        });
        let (granted, rows) = granting.await.map_err(std::io::Error::from)??;
        let (size, rows) = match granted[..] {
            [(true, true)] => (Some(size), rows),
            [(false, _)] => (None, rows.disarm()),
            _ => {
                drop(rows.disarm());
                return Ok(None);
            }
        };
        *current = Some(Lease { until, size, used: 1, rows: rows.clone() });
        drop(current);
        tokio::spawn(async move {
            sleep_until(until).await;
            if let Some(lease) = shared.lock().await.as_mut().filter(|lease| lease.until == until) {
                lease.rows = Reservation::default();
            }
            // The next lease's size depends on how much of this one was used.
            sleep_until(until + CACHE_TIME).await;
        });
        Ok(Some(rows))
    }

    /// For a caller that has waited for its turn on the quota's row, while another may have counted the headroom anew.
    pub(crate) async fn admit_by_headroom(
        &self,
        kind: Kind,
        within: &mut Transaction,
    ) -> Result<Option<Reservation>> {
        let block = Id::random();
        let granted: Vec<(bool, bool)> =
            self.grant(&block, kind, 1).rows(within).await.map_err(Error::unless_expelled)?;
        Ok((granted == [(true, true)]).then(|| self.guard(&block)))
    }

    /// Stops leases until the transaction ends, so that a count misses none.
    pub(crate) async fn lock_headroom(&self, within: &mut Transaction) -> Result<()> {
        let lock = sql("UPDATE quota_headroom SET quota = '' WHERE project = $1");
        lock.bind(&self.project).run(within).await.map(drop)
    }

    /// `used` has been counted in this transaction, after [`Self::lock_headroom`].
    pub(crate) async fn set_headroom(
        &self,
        quota: Quota,
        used: Usage,
        within: &mut Transaction,
    ) -> Result<()> {
        let left = |limit: Option<u32>, used| limit.map_or(i64::MAX, |limit| i64::from(limit) - used);
        let set = sql(
            "INSERT INTO quota_headroom SELECT project, record, $2, $3, $4, $5 FROM quotas WHERE project = $1 \
             ON CONFLICT (project) DO UPDATE SET quota = excluded.quota, running = $2, vcpus = $3, memory_mib = $4, \
             sandboxes = $5",
        );
        let set = set
            .bind(&self.project)
            .bind(left(quota.running, used.running))
            .bind(left(quota.vcpus, used.vcpus));
        let set =
            set.bind(left(quota.memory_mib, used.memory_mib)).bind(left(quota.sandboxes, used.sandboxes));
        set.run(within).await.map(drop)
    }

    /// Tells whether the project has a quota, and whether it got the block. A leased row is its own subject.
    fn grant(&self, block: &Id, Kind { vcpus, memory_mib, is_new }: Kind, size: u32) -> Statement {
        let grant = sql("WITH own AS (SELECT record FROM quotas WHERE project = $1), \
             taken AS (UPDATE quota_headroom SET running = running - $4, vcpus = vcpus - $4 * $5, \
                memory_mib = memory_mib - $4 * $6, sandboxes = sandboxes - $7 \
                WHERE project = $1 AND quota = (SELECT record FROM own) AND running >= $8 AND vcpus >= $8 * $5 \
                AND memory_mib >= $8 * $6 AND sandboxes >= $8 RETURNING 1), \
             reserved AS (INSERT INTO reservations (id, subject, project, node, vcpus, memory_mib) \
                SELECT $2 || number, $2 || number, $1, $3, $5, $6 FROM taken, generate_series(1, $4) AS number) \
             SELECT EXISTS (SELECT 1 FROM own), EXISTS (SELECT 1 FROM taken)");
        let grant =
            grant.bind(&self.project).bind(block).bind(&self.node).bind(size).bind(vcpus).bind(memory_mib);
        grant.bind(if is_new { size } else { 0 }).bind(size * MARGIN)
    }

    fn guard(&self, block: &Id) -> Reservation {
        let delete = sql("DELETE FROM reservations WHERE id > $1 AND id < $1 || '~'");
        Reservation::new(self.database.clone(), delete.bind(block))
    }
}

#[cfg(test)]
mod tests {
    use aenv_types::{Sandbox, SandboxId, State};
    use futures_util::future::join_all;
    use jiff::Timestamp;

    use super::*;
    use crate::tests::{SANDBOX_V1, another_node, open};
    use crate::{Catalog, Demand};

    #[tokio::test]
    async fn nodes_fill_a_quota_exactly_and_a_new_one_holds_at_once() {
        let (_place, first) = open().await;
        let sample: Sandbox = serde_json::from_str(SANDBOX_V1).unwrap();
        let nodes = join_all((0..4).map(|_| another_node(&first))).await;
        let create = async |node: &Catalog| {
            let (id, state) = (SandboxId::random(), State::Running { deadline: Timestamp::MAX });
            let admitted =
                node.of(&sample.project).reserve(&id, Demand::NewSandbox(sample.settings.shape)).await;
            let _reservation = admitted.unwrap().ok()?;
            node.add_sandbox(&Sandbox { id, state, ..sample.clone() }).await.ok()
        };
        let fill = || join_all(nodes.iter().map(async |node| while create(node).await.is_some() {}));
        let count = async |table| {
            sql("SELECT COUNT(*) FROM ").push(table).clone().value::<i64>(&first.database).await.unwrap()
        };
        let limit =
            |running| first.set_quota(&sample.project, Quota { running: Some(running), ..Quota::default() });

        create(&nodes[0]).await.unwrap();
        limit(10_000).await.unwrap();
        for _ in 0..20 {
            create(&nodes[0]).await.unwrap();
        }
        limit(300).await.unwrap();
        fill().await;
        while count("reservations").await > 0 {
            tokio::time::sleep(CACHE_TIME / 10).await;
        }
        fill().await;
        assert_eq!(count("sandboxes").await, 300);
        first.set_quota(&sample.project, Quota::default()).await.unwrap();
        limit(340).await.unwrap();
        create(&nodes[0]).await.unwrap();
        first.set_quota(&sample.project, Quota::default()).await.unwrap();
        for _ in 0..39 {
            create(&nodes[0]).await.unwrap();
        }
        limit(340).await.unwrap();
        assert_eq!(join_all(nodes.iter().map(create)).await, [None; 4]);
    }
}
