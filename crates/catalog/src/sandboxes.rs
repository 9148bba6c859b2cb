//! Sandboxes' records. Most may be of paused ones, so a page of a list must not cost more for them.

use aenv_store::Id;
use jiff::Timestamp;
use sqlx::{QueryBuilder, query, query_as, query_scalar};

use crate::{Catalog, ProjectCatalog, Result, Sandbox, Window, nanoseconds, parse};

impl Sandbox {
    /// Its place in a list.
    pub fn position(&self) -> (i64, String) {
        (nanoseconds(self.started_at), self.id.to_string())
    }
}

impl Catalog {
    pub async fn put_sandbox(&self, sandbox: &Sandbox) -> Result<()> {
        const SQL: &str = "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
            ON CONFLICT (id) DO UPDATE SET record = $2, expires_at = $3, started_at = $4, is_paused = $5, \
            vcpus = $7, memory_mib = $8";
        self.write_sandbox(SQL, sandbox).await.map(drop)
    }

    /// Adds it if it is missing, and says whether it was.
    pub async fn restore_sandbox(&self, sandbox: &Sandbox) -> Result<bool> {
        self.write_sandbox(
            "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING",
            sandbox,
        )
        .await
    }

    pub async fn sandbox(&self, id: &Id) -> Result<Option<Sandbox>> {
        let rows = query_scalar("SELECT record FROM sandboxes WHERE id = $1").bind(id.as_str());
        Ok(parse(rows.fetch_all(&self.pool).await?)?.pop())
    }

    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        parse(query_scalar("SELECT record FROM sandboxes").fetch_all(&self.pool).await?)
    }

    /// Each sandbox's ID and access token, without the cost of its record.
    pub async fn access_tokens(&self) -> Result<Vec<(String, String)>> {
        Ok(query_as("SELECT id, record ->> 'access_token' FROM sandboxes").fetch_all(&self.pool).await?)
    }

    /// See [`Sandbox::due_at`].
    pub async fn due_sandboxes(&self, now: Timestamp) -> Result<Vec<Sandbox>> {
        let rows = query_scalar("SELECT record FROM sandboxes WHERE expires_at < $1").bind(now.as_second());
        parse(rows.fetch_all(&self.pool).await?)
    }

    pub(crate) async fn fill_sandbox_columns(&self) -> Result<()> {
        let unfilled = query_scalar("SELECT record FROM sandboxes WHERE vcpus IS NULL");
        for sandbox in parse(unfilled.fetch_all(&self.pool).await?)? {
            self.put_sandbox(&sandbox).await?;
        }
        Ok(())
    }

    async fn write_sandbox(&self, sql: &'static str, sandbox: &Sandbox) -> Result<bool> {
        let write = query(sql)
            .bind(sandbox.id.as_str())
            .bind(serde_json::to_string(sandbox)?)
            .bind(sandbox.due_at().map(Timestamp::as_second))
            .bind(nanoseconds(sandbox.started_at))
            .bind(sandbox.state.is_paused())
            .bind(sandbox.project.as_str())
            .bind(i64::from(sandbox.settings.shape.vcpus))
            .bind(i64::from(sandbox.settings.shape.memory_mib));
        Ok(write.execute(&self.pool).await?.rows_affected() == 1)
    }
}

impl ProjectCatalog {
    pub async fn sandbox(&self, id: &Id) -> Result<Option<Sandbox>> {
        let rows = query_scalar("SELECT record FROM sandboxes WHERE project = $1 AND id = $2");
        Ok(parse(rows.bind(self.project.as_str()).bind(id.as_str()).fetch_all(&self.pool).await?)?.pop())
    }

    pub async fn has_sandbox(&self, id: &Id) -> Result<bool> {
        let row = query_scalar("SELECT EXISTS (SELECT 1 FROM sandboxes WHERE project = $1 AND id = $2)");
        Ok(row.bind(self.project.as_str()).bind(id.as_str()).fetch_one(&self.pool).await?)
    }

    /// With `is_paused`, only those of which that is so.
    pub async fn sandboxes_in(&self, window: Window, is_paused: Option<bool>) -> Result<Vec<Sandbox>> {
        let mut sql = QueryBuilder::new("SELECT record FROM sandboxes WHERE project = ");
        sql.push_bind(self.project.as_str());
        if let Some(is_paused) = is_paused {
            sql.push(" AND is_paused = ").push_bind(is_paused);
        }
        window.finish(&mut sql, "started_at");
        parse(sql.build_query_scalar().fetch_all(&self.pool).await?)
    }
}
