//! The cluster's nodes. A node renews its lease by incrementing a counter, so the nodes' clocks need not agree.

use std::sync::atomic::Ordering::Relaxed;

use aenv_types::{Id, NodeId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::database::{Database, Statement, sql};
use crate::{Catalog, Result, parse};

/// About this many nodes take each turn at polling. The chance that none does is 1 in 3,000.
const POLLERS: usize = 8;

pub struct Heartbeat<T> {
    pub node: NodeId,
    pub count: i64,
    /// `None` if this version of aenv cannot read the report.
    pub report: Option<T>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MembershipStatus {
    Member,
    /// The node was expelled and lost all that it owned. It is now a member again.
    Readmitted,
    /// Another server has started with the same node ID.
    Replaced,
}

impl Catalog {
    /// Identifies this run of the server among the runs of its node.
    pub fn run(&self) -> &Id {
        &self.run
    }

    /// Takes the run ID of the process that this one replaces on a reload. To the cluster, the two are one server.
    #[must_use]
    pub fn continuing(self, run: Id) -> Self {
        Self { run, ..self }
    }

    pub fn set_node_count(&self, count: usize) {
        self.node_count.store(count, Relaxed);
    }

    /// Whether this node should now look for work that any node could do. If all did, the catalog's load would grow with
    /// the product of their number and the amount of work.
    pub fn has_polling_turn(&self) -> bool {
        fastrand::usize(..self.node_count.load(Relaxed).max(1)) < POLLERS
    }

    /// Joins the cluster, replacing any earlier server that had this node's ID.
    pub async fn join(&self, report: &impl Serialize) -> Result<()> {
        let join = sql("INSERT INTO nodes VALUES ($1, $2, 0, $3) \
             ON CONFLICT (id) DO UPDATE SET run = $2, beat = nodes.beat + 1, record = $3");
        let join = join.bind(&self.node).bind(&self.run).bind(serde_json::to_string(report)?);
        join.run(&self.database).await.map(drop)
    }

    pub async fn beat(&self, report: &impl Serialize) -> Result<MembershipStatus> {
        let beat = sql("INSERT INTO nodes VALUES ($1, $2, 0, $3) \
             ON CONFLICT (id) DO UPDATE SET beat = nodes.beat + 1, record = $3 WHERE nodes.run = $2 RETURNING beat");
        let beat = beat.bind(&self.node).bind(&self.run).bind(serde_json::to_string(report)?);
        Ok(match beat.column::<i64>(&self.reserved).await?.pop() {
            None => MembershipStatus::Replaced,
            Some(0) => MembershipStatus::Readmitted,
            Some(_) => MembershipStatus::Member,
        })
    }

    /// Sends a heartbeat on behalf of this node's last server, which keeps the lease while the new server starts.
    pub async fn prolong(&self, report: &impl Serialize) -> Result<()> {
        let beat =
            sql("UPDATE nodes SET beat = beat + 1, record = $2 WHERE id = $1 AND run <> $3").bind(&self.node);
        beat.bind(serde_json::to_string(report)?).bind(&self.run).run(&self.reserved).await.map(drop)
    }

    pub async fn heartbeats<T: DeserializeOwned>(&self) -> Result<Vec<Heartbeat<T>>> {
        read_heartbeats(sql("SELECT id, beat, record FROM nodes"), &self.database).await
    }

    /// Reads the heartbeats of up to `count` nodes: those whose IDs follow `after`, and then those from the start.
    pub async fn heartbeats_after<T: DeserializeOwned>(
        &self,
        after: &NodeId,
        count: u32,
    ) -> Result<Vec<Heartbeat<T>>> {
        let ring = sql("SELECT id, beat, record FROM ( \
             SELECT * FROM (SELECT * FROM nodes WHERE id > $1 ORDER BY id LIMIT $2) AS later UNION ALL \
             SELECT * FROM (SELECT * FROM nodes WHERE id <= $1 ORDER BY id LIMIT $2) AS earlier \
             ) AS ring ORDER BY id <= $1, id LIMIT $2");
        read_heartbeats(ring.bind(after).bind(count), &self.reserved).await
    }

    pub async fn heartbeats_of<T: DeserializeOwned>(&self, nodes: &[NodeId]) -> Result<Vec<Heartbeat<T>>> {
        let mut query = sql("SELECT id, beat, record FROM nodes WHERE id");
        query.push_in(nodes);
        read_heartbeats(query, &self.database).await
    }

    pub async fn has_node(&self, node: &NodeId) -> Result<bool> {
        sql("SELECT EXISTS (SELECT 1 FROM nodes WHERE id = $1)").bind(node).value(&self.database).await
    }

    /// Expels `node` and takes all that it owned, unless its heartbeat has moved past `count`. Returns whether it did.
    ///
    /// A sandbox's row refers to its node's, so an expelled node can neither keep nor claim any.
    pub async fn expel(&self, node: &NodeId, count: i64) -> Result<bool> {
        let mut transaction = self.database.begin().await?;
        let lock = sql("UPDATE nodes SET beat = beat WHERE id = $1 AND beat = $2").bind(node).bind(count);
        let is_silent = lock.run(&mut transaction).await?;
        if is_silent {
            for take in [
                "UPDATE sandboxes SET node = $2 WHERE node = $1",
                "UPDATE builds SET node = $2 WHERE node = $1 AND NOT has_ended",
            ] {
                sql(take).bind(node).bind(&self.node).run(&mut transaction).await?;
            }
            for forget in ["DELETE FROM reservations WHERE node = $1", "DELETE FROM nodes WHERE id = $1"] {
                sql(forget).bind(node).run(&mut transaction).await?;
            }
        }
        transaction.commit().await.map(|()| is_silent)
    }

    /// Leaves the cluster. A node that still owns a sandbox stays, and may come back until its lease lapses.
    pub async fn leave(&self) -> Result<()> {
        self.forget_reservations().await?;
        let leave = sql("DELETE FROM nodes WHERE id = $1 AND run = $2 \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE node = $1)");
        leave.bind(&self.node).bind(&self.run).run(&self.database).await.map(drop)
    }

    /// Registers a single node, which sends no heartbeats. It takes all sandboxes and builds, since its ID may be new.
    pub(crate) async fn become_sole_node(&self) -> Result<()> {
        for statement in [
            "INSERT INTO nodes VALUES ($1, '', 0, 'null') ON CONFLICT DO NOTHING",
            "UPDATE sandboxes SET node = $1 WHERE COALESCE(node, '') <> $1",
            "UPDATE builds SET node = $1 WHERE NOT has_ended AND node <> $1",
        ] {
            sql(statement).bind(&self.node).run(&self.database).await?;
        }
        Ok(())
    }
}

async fn read_heartbeats<T: DeserializeOwned>(
    query: Statement,
    database: &Database,
) -> Result<Vec<Heartbeat<T>>> {
    let read = |(node, count, report): (String, i64, String)| {
        Ok(Heartbeat { node: parse(node)?, count, report: serde_json::from_str(&report).ok() })
    };
    query.rows(database).await?.into_iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aenv_types::{Keep, Retention, SandboxId};
    use futures_util::future::join_all;

    use super::*;
    use crate::Error;
    use crate::tests::{SANDBOX_V1, another_node, open, template};
    use aenv_types::{Reason, Sandbox, State, Termination};

    async fn count_of(catalog: &Catalog) -> i64 {
        let all = catalog.heartbeats::<()>().await.unwrap();
        all.into_iter().find(|it| it.node == catalog.node).unwrap().count
    }

    #[tokio::test]
    async fn of_many_nodes_that_claim_a_sandbox_one_gets_it() {
        let (_place, first) = open().await;
        let sandbox: Sandbox = serde_json::from_str(SANDBOX_V1).unwrap();
        let nodes = join_all((0..8).map(|_| another_node(&first))).await;
        first.add_sandbox(&sandbox).await.unwrap();
        assert!(matches!(nodes[0].claim_sandbox(&sandbox.id).await, Err(Error::NotOwner)));

        first.release_sandbox(&sandbox.id, None).await.unwrap();
        let claims = join_all(nodes.iter().map(|node| node.claim_sandbox(&sandbox.id))).await;
        let writes = join_all(nodes.iter().map(|node| node.update_sandbox(&sandbox, None))).await;
        assert_eq!(claims.iter().flatten().count(), 1);
        assert!(claims.iter().zip(writes).all(|(claim, write)| claim.is_ok() == write.is_ok()));
    }

    #[tokio::test]
    async fn an_expelled_node_commits_nothing() {
        let (_place, target) = open().await;
        let (silent, sandbox) =
            (another_node(&target).await, serde_json::from_str::<Sandbox>(SANDBOX_V1).unwrap());
        silent.add_sandbox(&sandbox).await.unwrap();
        let seen = count_of(&silent).await;
        assert_eq!(silent.beat(&()).await.unwrap(), MembershipStatus::Member);
        assert!(!target.expel(&silent.node, seen).await.unwrap(), "a late heartbeat saves it");
        silent.leave().await.unwrap();
        assert!(target.expel(&silent.node, count_of(&silent).await).await.unwrap());

        let ending =
            Termination { reason: Reason::Killed, at: sandbox.started_at, detail: None, last_snapshot: None };
        assert!(matches!(silent.update_sandbox(&sandbox, None).await, Err(Error::NotOwner)));
        assert!(matches!(silent.end_sandbox(&sandbox, ending).await, Err(Error::NotOwner)));
        silent.release_sandbox(&sandbox.id, None).await.unwrap();
        assert_eq!(target.own_sandboxes().await.unwrap().len(), 1);

        target.release_sandbox(&sandbox.id, Some(&silent.node)).await.unwrap();
        let new = Sandbox { id: SandboxId::random(), ..sandbox.clone() };
        assert!(matches!(silent.add_sandbox(&new).await, Err(Error::Unavailable(_))));
        assert!(matches!(silent.claim_sandbox(&sandbox.id).await, Err(Error::Unavailable(_))));
        assert_eq!(silent.beat(&()).await.unwrap(), MembershipStatus::Readmitted);
        assert_eq!(silent.claim_sandbox(&sandbox.id).await.unwrap().node, Some(silent.node.clone()));
    }

    #[tokio::test]
    async fn a_sandbox_is_released_in_every_state_but_running() {
        let (_place, catalog) = open().await;
        let parked: Sandbox = serde_json::from_str(SANDBOX_V1).unwrap();
        let time = parked.started_at;
        for (state, is_released) in [
            (State::Running { deadline: time }, false),
            (State::Asleep { deadline: time }, true),
            (State::Paused { since: time, kept: Keep::Everything, time_left: Default::default() }, true),
            (parked.state, true),
        ] {
            let mut sandbox = Sandbox { state, ..parked.clone() };
            for retention in [None, Some(Retention { time: Duration::from_secs(60), set_at: time })] {
                sandbox.id = SandboxId::random();
                sandbox.settings.retention = retention;
                catalog.add_sandbox(&sandbox).await.unwrap();
                catalog.release_sandbox(&sandbox.id, None).await.unwrap();
                let owner = catalog.sandbox(&sandbox.id).await.unwrap().unwrap().node;
                assert_eq!(owner.is_none(), is_released, "{state:?}");
            }
        }
    }

    #[tokio::test]
    async fn an_expelled_node_publishes_no_build() {
        let (_place, target) = open().await;
        let (silent, built) = (another_node(&target).await, template("app"));
        let begin = sql("INSERT INTO builds VALUES ($1, '', 'app', 0, FALSE, 'default', $2)");
        begin.bind(&built.id).bind(&silent.node).run(&target.database).await.unwrap();
        assert!(target.expel(&silent.node, count_of(&silent).await).await.unwrap());
        assert!(matches!(silent.of(&built.project).add_template(&built).await, Err(Error::NotOwner)));
        assert_eq!(target.of(&built.project).template("app").await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_heartbeat_passes_a_queue_for_connections() {
        let (_place, catalog) = open().await;
        let mut held = Vec::new();
        while catalog.is_shared() && held.len() < crate::database::MAX_CONNECTIONS {
            held.push(catalog.database.begin().await.unwrap());
        }
        assert_eq!(catalog.beat(&()).await.unwrap(), MembershipStatus::Member);
        assert_eq!(catalog.heartbeats_after::<()>(&catalog.node, 9).await.unwrap().len(), 1);
    }

    #[tokio::test]
    async fn of_two_servers_with_one_id_the_later_stays() {
        let (_place, catalog) = open().await;
        let earlier = another_node(&catalog).await;
        let later = earlier.as_node(earlier.node.clone());
        later.join(&()).await.unwrap();
        earlier.leave().await.unwrap();
        let statuses = [earlier.beat(&()).await.unwrap(), later.beat(&()).await.unwrap()];
        assert_eq!(statuses, [MembershipStatus::Replaced, MembershipStatus::Member]);
    }
}
