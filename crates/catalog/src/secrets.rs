//! Projects' secrets, and their certificate authorities. The catalog sees values only encrypted.

use aenv_types::{Encrypted, Project, Secret};

use crate::database::{Statement, sql};
use crate::{Catalog, ProjectCatalog, Result, Window, nanoseconds, parse};

impl ProjectCatalog {
    /// Returns false if the name is taken.
    pub async fn add_secret(&self, secret: &Secret, value: &Encrypted) -> Result<bool> {
        let insert =
            sql("INSERT INTO secrets VALUES ($1, $2, $6, $7, $8, $3, $4, $5) ON CONFLICT DO NOTHING");
        let insert = self.bind_secret(insert, secret, value)?.bind(&secret.name).bind(&secret.reference);
        self.run_durably(insert.bind(nanoseconds(secret.created_at))).await
    }

    /// Returns false unless the stored version is the one before that of `secret`.
    pub async fn update_secret(&self, secret: &Secret, value: &Encrypted) -> Result<bool> {
        let update = sql("UPDATE secrets SET version = $3, record = $4, value = $5 \
             WHERE project = $1 AND id = $2 AND version = $3 - 1");
        self.run_durably(self.bind_secret(update, secret, value)?).await
    }

    fn bind_secret(&self, statement: Statement, secret: &Secret, value: &Encrypted) -> Result<Statement> {
        let statement = statement.bind(&self.project).bind(&secret.id).bind(secret.version);
        Ok(statement.bind(serde_json::to_string(secret)?).bind(&value.0))
    }

    pub async fn delete_secret(&self, id_or_name: &str) -> Result<bool> {
        let delete = sql("DELETE FROM secrets WHERE project = $1 AND (id = $2 OR name = $2)");
        self.run_durably(delete.bind(&self.project).bind(id_or_name)).await
    }

    async fn run_durably(&self, statement: Statement) -> Result<bool> {
        let has_changed = statement.run(&self.database).await?;
        self.database.sync().await.map(|()| has_changed)
    }

    pub async fn secret(&self, id_or_name: &str) -> Result<Option<Secret>> {
        let query = sql("SELECT record FROM secrets WHERE project = $1 AND (id = $2 OR name = $2)");
        Ok(query.bind(&self.project).bind(id_or_name).records(&self.database).await?.pop())
    }

    pub async fn secrets(&self, window: Window) -> Result<Vec<Secret>> {
        let query = sql("SELECT record FROM secrets WHERE project = $1").bind(&self.project);
        window.finish(query, "created_at").records(&self.database).await
    }

    /// Returns each of the `references` that a secret has, with its value.
    pub async fn secret_values(&self, references: &[&str]) -> Result<Vec<(String, Encrypted)>> {
        let mut query =
            sql("SELECT reference, value FROM secrets WHERE project = $1 AND reference").bind(&self.project);
        query.push_in(references.iter().copied());
        let rows: Vec<(String, String)> = query.rows(&self.database).await?;
        Ok(rows.into_iter().map(|(reference, value)| (reference, Encrypted(value))).collect())
    }

    /// Returns the number of secrets, and two more numbers. One of the three changes whenever a secret does.
    pub async fn secret_totals(&self) -> Result<[i64; 3]> {
        let query =
            sql("SELECT COUNT(*), CAST(COALESCE(SUM(version), 0) AS BIGINT), COALESCE(MAX(created_at), 0) \
             FROM secrets WHERE project = $1");
        let totals: Option<(i64, i64, i64)> = query.bind(&self.project).rows(&self.database).await?.pop();
        Ok(totals.unwrap_or_default().into())
    }

    pub async fn authority(&self) -> Result<Option<Encrypted>> {
        let query = sql("SELECT value FROM authorities WHERE project = $1").bind(&self.project);
        Ok(query.column(&self.database).await?.pop().map(Encrypted))
    }

    /// Does nothing unless the stored authority is still `old`.
    pub async fn replace_authority(&self, old: Option<&Encrypted>, new: &Encrypted) -> Result<()> {
        let set = sql("INSERT INTO authorities VALUES ($1, $2) \
             ON CONFLICT (project) DO UPDATE SET value = $2 WHERE authorities.value = $3");
        let set = set.bind(&self.project).bind(&new.0).bind(old.map(|old| old.0.as_str()));
        self.run_durably(set).await.map(drop)
    }
}

impl Catalog {
    /// Replaces each encrypted value for which `renew` gives another.
    pub async fn reencrypt(&self, renew: impl Fn(&Project, &Encrypted) -> Option<Encrypted>) -> Result<()> {
        for table in ["secrets", "authorities", "webhooks"] {
            let mut query = sql("SELECT project, value FROM ");
            query.push(table);
            for (project, value) in query.rows::<(String, String)>(&self.database).await? {
                let (project, old) = (parse(project)?, Encrypted(value));
                let Some(new) = renew(&project, &old) else { continue };
                let mut update = sql("UPDATE ").bind(&new.0).bind(&project).bind(&old.0);
                update.push(table).push(" SET value = $1 WHERE project = $2 AND value = $3");
                update.run(&self.database).await?;
            }
        }
        Ok(())
    }
}
