//! Sandboxes' records. Most sandboxes may be paused, so the cost of a page of a list must not grow with their number.
//!
//! A record is changed only by the node that its row names. Each statement tests that itself, so a node that has
//! lost a sandbox, and does not know it yet, can commit nothing.

use aenv_types::{Id, NodeId, Sandbox, SandboxId};
use jiff::Timestamp;

use crate::database::{Database, Statement, sql};
use crate::{
    Catalog, Error, LifecycleEvent, LifecycleKind, Prefilter, ProjectCatalog, Result, Window, nanoseconds,
};

/// Binds every column of the sandbox's row except `node`, as `$1` to `$10`.
fn bind_row(sandbox: &Sandbox, statement: &'static str) -> Result<Statement> {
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
    /// Adds a sandbox that this node owns, and postpones the expiry of its template.
    pub async fn add_sandbox(&self, sandbox: &Sandbox) -> Result<()> {
        let insert =
            "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $11, $9, $10) RETURNING id";
        let mut followers = LifecycleEvent::new(LifecycleKind::Created, sandbox).statements()?;
        let used = sql(
            "UPDATE templates SET used_at = $2 WHERE id = $1 AND used_at < $2 AND EXISTS (SELECT 1 FROM changed)",
        );
        followers.push(used.bind(&sandbox.settings.template).bind(Timestamp::now().as_second()));
        let adding =
            bind_row(sandbox, insert)?.bind(&self.node).rows_with::<(String,)>(followers, &self.database);
        adding.await.map(drop).map_err(Error::unless_expelled)
    }

    /// `event` is what the change is to the sandbox's user, if anything. Returns the ID of the sandbox's GC root.
    pub async fn update_sandbox(&self, sandbox: &Sandbox, event: Option<LifecycleKind>) -> Result<Id> {
        let update = bind_row(
            sandbox,
            "UPDATE sandboxes SET record = $2, expires_at = $3, started_at = $4, is_paused = $5, project = $6, \
             vcpus = $7, memory_mib = $8, access_token = $9, founder = $10 WHERE id = $1 AND node = $11 \
             RETURNING COALESCE((SELECT value FROM facts WHERE name = 'root ' || $1), $1)",
        )?;
        let followers =
            event.map_or(Ok(Vec::new()), |kind| LifecycleEvent::new(kind, sandbox).statements())?;
        let (root,) = update
            .bind(&self.node)
            .rows_with(followers, &self.database)
            .await?
            .pop()
            .ok_or(Error::NotOwner)?;
        crate::parse(root)
    }

    /// Adds a sandbox that has no owner, unless it exists or has ended. Returns whether it did.
    pub async fn restore_sandbox(&self, sandbox: &Sandbox) -> Result<bool> {
        let insert = bind_row(
            sandbox,
            "INSERT INTO sandboxes SELECT $1, $2, $3, $4, $5, $6, $7, $8, NULL, $9, $10 \
             WHERE NOT EXISTS (SELECT 1 FROM endings WHERE id = $1) ON CONFLICT DO NOTHING",
        )?;
        insert.run(&self.database).await
    }

    /// Takes ownership of a sandbox and returns its current record. Fails if another node owns it, or if it has ended.
    pub async fn claim_sandbox(&self, id: &SandboxId) -> Result<Sandbox> {
        let claim = sql("UPDATE sandboxes SET node = $2 WHERE id = $1 AND (node IS NULL OR node = $2) \
             RETURNING record, node");
        let claimed = read(claim.bind(id).bind(&self.node), &self.database).await;
        claimed.map_err(Error::unless_expelled)?.pop().ok_or(Error::NotOwner)
    }

    /// Like [`Self::claim_sandbox`], but only if the sandbox has no owner.
    pub async fn claim_if_unowned(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let claim =
            sql("UPDATE sandboxes SET node = $2 WHERE id = $1 AND node IS NULL RETURNING record, node");
        Ok(read(claim.bind(id).bind(&self.node), &self.database).await.map_err(Error::unless_expelled)?.pop())
    }

    /// Gives a sandbox to `target`, or to whichever node claims it. All of its data must be in the store.
    pub async fn release_sandbox(&self, id: &SandboxId, target: Option<&NodeId>) -> Result<()> {
        // A release that timed out may still reach the database after a resume, so it must skip a running sandbox.
        // Of the states that are not paused, only sleep has a due time.
        let release = sql("UPDATE sandboxes SET node = (SELECT id FROM nodes WHERE id = $3) \
             WHERE id = $1 AND node = $2 AND (is_paused OR expires_at IS NOT NULL)");
        release.bind(id).bind(&self.node).bind(target).run(&self.database).await.map(drop)
    }

    pub async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let query = sql("SELECT record, node FROM sandboxes WHERE id = $1").bind(id);
        Ok(read(query, &self.database).await?.pop())
    }

    pub async fn own_sandboxes(&self) -> Result<Vec<Sandbox>> {
        read(sql("SELECT record, node FROM sandboxes WHERE node = $1").bind(&self.node), &self.database).await
    }

    /// Returns the next batch of sandboxes, in the order of their IDs.
    pub async fn sandboxes_after(&self, id: &str) -> Result<Vec<Sandbox>> {
        let batch = sql("SELECT record, node FROM sandboxes WHERE id > $1 ORDER BY id LIMIT 1000");
        read(batch.bind(id), &self.database).await
    }

    /// Returns the next batch of sandbox IDs, in order, each with its access token. No record is parsed.
    pub async fn access_tokens(&self, after: &str) -> Result<Vec<(String, String)>> {
        let batch = sql("SELECT id, access_token FROM sandboxes WHERE id > $1 ORDER BY id LIMIT 250");
        batch.bind(after).rows(&self.database).await
    }

    /// Lists this node's sandboxes that are past their [`Sandbox::due_at`], and with `unowned` those that have no owner too.
    pub async fn due_sandboxes(&self, now: Timestamp, unowned: bool) -> Result<Vec<Sandbox>> {
        let mut due = sql("SELECT record, node FROM sandboxes WHERE expires_at < $1 AND ");
        due.push(if unowned { "COALESCE(node, $2) = $2" } else { "node = $2" });
        read(due.bind(now.as_second()).bind(&self.node), &self.database).await
    }
}

impl ProjectCatalog {
    pub async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let query = sql("SELECT record, node FROM sandboxes WHERE project = $1 AND id = $2");
        Ok(self.read(query.bind(&self.project).bind(id)).await?.pop())
    }

    pub async fn has_sandbox(&self, id: &SandboxId) -> Result<bool> {
        let query = sql("SELECT EXISTS (SELECT 1 FROM sandboxes WHERE project = $1 AND id = $2)");
        query.bind(&self.project).bind(id).value(&self.database).await
    }

    /// Lists a page of sandboxes: the paused ones, the others, or with `None` all. The page may be short although more follow.
    pub async fn sandboxes_in(
        &self,
        window: Window,
        is_paused: Option<bool>,
        prefilter: &Prefilter,
    ) -> Result<Vec<Sandbox>> {
        let select = |columns| self.select_sandboxes(columns, is_paused);
        prefilter.scan(&self.database, window, (select, "record, node"), |query| self.read(query)).await
    }

    pub async fn count_sandboxes(&self, is_paused: Option<bool>) -> Result<i64> {
        self.select_sandboxes("COUNT(*)", is_paused).value(&self.database).await
    }

    fn select_sandboxes(&self, columns: &'static str, is_paused: Option<bool>) -> Statement {
        let mut query = sql("SELECT ");
        query.push(columns).push(" FROM sandboxes WHERE project = ").push_value(&self.project);
        if let Some(is_paused) = is_paused {
            query.push(" AND is_paused = ").push_value(is_paused);
        }
        query
    }

    /// On a single node this leaves out the owner: clients have no use for it, and its ID may change.
    async fn read(&self, query: Statement) -> Result<Vec<Sandbox>> {
        if self.database.is_shared() {
            read(query, &self.database).await
        } else {
            query.records(&self.database).await
        }
    }
}

async fn read(query: Statement, database: &Database) -> Result<Vec<Sandbox>> {
    query.records_with_node(database, |sandbox: &mut Sandbox| &mut sandbox.node).await
}
