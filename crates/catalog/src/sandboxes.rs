//! Sandboxes' records. Most may be of paused ones, so a page of a list must not cost more for them.
//!
//! A record is changed only by the node that its row names. Each statement tests that itself, so a node that has
//! lost a sandbox, and does not know it yet, can commit nothing.

use aenv_types::{Id, Sandbox};
use jiff::Timestamp;

use crate::database::{Database, Statement, sql};
use crate::{Catalog, Error, ProjectCatalog, Result, Window, nanoseconds};

/// The values of a row, but for its node.
fn fill(sandbox: &Sandbox, statement: &'static str) -> Result<Statement> {
    Ok(sql(statement)
        .bind(&sandbox.id)
        .bind(serde_json::to_string(sandbox)?)
        .bind(sandbox.due_at().map(Timestamp::as_second))
        .bind(nanoseconds(sandbox.started_at))
        .bind(sandbox.state.is_paused())
        .bind(&sandbox.project)
        .bind(sandbox.settings.shape.vcpus)
        .bind(sandbox.settings.shape.memory_mib)
        .bind(&sandbox.access_token)
        .bind(&sandbox.descent().founder))
}

impl Catalog {
    /// As this node's.
    pub async fn add_sandbox(&self, sandbox: &Sandbox) -> Result<()> {
        let insert =
            fill(sandbox, "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $11, $9, $10)")?;
        insert.bind(&self.node).run(&self.database).await.map(drop).map_err(Error::unless_expelled)
    }

    pub async fn update_sandbox(&self, sandbox: &Sandbox) -> Result<()> {
        let update = fill(
            sandbox,
            "UPDATE sandboxes SET record = $2, expires_at = $3, started_at = $4, is_paused = $5, project = $6, \
             vcpus = $7, memory_mib = $8, access_token = $9, founder = $10 WHERE id = $1 AND node = $11",
        )?;
        update.bind(&self.node).run(&self.database).await?.then_some(()).ok_or(Error::NotOwner)
    }

    /// Adds it, as no node's, unless it is there or has ended. Says whether it did.
    pub async fn restore_sandbox(&self, sandbox: &Sandbox) -> Result<bool> {
        let insert = fill(
            sandbox,
            "INSERT INTO sandboxes SELECT $1, $2, $3, $4, $5, $6, $7, $8, NULL, $9, $10 \
             WHERE NOT EXISTS (SELECT 1 FROM endings WHERE id = $1) ON CONFLICT DO NOTHING",
        )?;
        insert.run(&self.database).await
    }

    /// Makes it this node's, unless it is another's or has ended, and returns its record as it then is.
    pub async fn claim_sandbox(&self, id: &Id) -> Result<Sandbox> {
        let claim = sql("UPDATE sandboxes SET node = $2 WHERE id = $1 AND (node IS NULL OR node = $2) \
             RETURNING record, node");
        let claimed = read(claim.bind(id).bind(&self.node), &self.database).await;
        claimed.map_err(Error::unless_expelled)?.pop().ok_or(Error::NotOwner)
    }

    /// Gives it to `target`, or to whichever node claims it. All that it needs must be in the store.
    pub async fn release_sandbox(&self, id: &Id, target: Option<&Id>) -> Result<()> {
        // A release that timed out may still reach the database after a resume, so it must skip a running sandbox.
        // Of the states that are not paused, only sleep has a due time.
        let release = sql("UPDATE sandboxes SET node = (SELECT id FROM nodes WHERE id = $3) \
             WHERE id = $1 AND node = $2 AND (is_paused OR expires_at IS NOT NULL)");
        release.bind(id).bind(&self.node).bind(target).run(&self.database).await.map(drop)
    }

    pub async fn sandbox(&self, id: &Id) -> Result<Option<Sandbox>> {
        Ok(read(sql("SELECT record, node FROM sandboxes WHERE id = $1").bind(id), &self.database)
            .await?
            .pop())
    }

    pub async fn own_sandboxes(&self) -> Result<Vec<Sandbox>> {
        read(sql("SELECT record, node FROM sandboxes WHERE node = $1").bind(&self.node), &self.database).await
    }

    /// A batch, in the order of their IDs.
    pub async fn sandboxes_after(&self, id: &str) -> Result<Vec<Sandbox>> {
        let batch = sql("SELECT record, node FROM sandboxes WHERE id > $1 ORDER BY id LIMIT 1000");
        read(batch.bind(id), &self.database).await
    }

    /// A batch of sandboxes' IDs, in order, each with its access token and without the cost of its record.
    pub async fn access_tokens(&self, after: &str) -> Result<Vec<(String, String)>> {
        let batch = sql("SELECT id, access_token FROM sandboxes WHERE id > $1 ORDER BY id LIMIT 250");
        batch.bind(after).rows(&self.database).await
    }

    /// Those that are not another node's. See `Sandbox::due_at`.
    pub async fn due_sandboxes(&self, now: Timestamp) -> Result<Vec<Sandbox>> {
        let due = sql("SELECT record, node FROM sandboxes WHERE expires_at < $1 AND COALESCE(node, $2) = $2");
        read(due.bind(now.as_second()).bind(&self.node), &self.database).await
    }
}

impl ProjectCatalog {
    pub async fn sandbox(&self, id: &Id) -> Result<Option<Sandbox>> {
        let query = sql("SELECT record, node FROM sandboxes WHERE project = $1 AND id = $2");
        Ok(self.read(query.bind(&self.project).bind(id)).await?.pop())
    }

    pub async fn has_sandbox(&self, id: &Id) -> Result<bool> {
        let query = sql("SELECT EXISTS (SELECT 1 FROM sandboxes WHERE project = $1 AND id = $2)");
        query.bind(&self.project).bind(id).value(&self.database).await
    }

    /// With `is_paused`, only those of which that is so.
    pub async fn sandboxes_in(&self, window: Window, is_paused: Option<bool>) -> Result<Vec<Sandbox>> {
        let mut query = sql("SELECT record, node FROM sandboxes WHERE project = $1").bind(&self.project);
        if let Some(is_paused) = is_paused {
            query.push(" AND is_paused = ").push_value(is_paused);
        }
        self.read(window.finish(query, "started_at")).await
    }

    /// Outside a cluster a client has no use for the node, whose ID may change.
    async fn read(&self, query: Statement) -> Result<Vec<Sandbox>> {
        match self.database.is_shared() {
            true => read(query, &self.database).await,
            false => query.records(&self.database).await,
        }
    }
}

async fn read(query: Statement, database: &Database) -> Result<Vec<Sandbox>> {
    query.records_with_node(database, |sandbox: &mut Sandbox| &mut sandbox.node).await
}
