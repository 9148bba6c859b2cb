//! Webhooks, and the kinds of event that each takes.

use aenv_types::{Encrypted, Project};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::{Statement, sql};
use crate::{Catalog, LifecycleKind, ProjectCatalog, Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct Webhook {
    pub id: String,
    pub project: Project,
    pub name: String,
    pub url: String,
    pub kinds: Vec<LifecycleKind>,
    pub is_enabled: bool,
    pub created_at: Timestamp,
}

impl ProjectCatalog {
    pub async fn add_webhook(&self, webhook: &Webhook, secret: &Encrypted) -> Result<()> {
        self.write_webhook(sql("INSERT INTO webhooks VALUES ($1, $2, $3, $4)"), webhook, Some(secret))
            .await
            .map(drop)
    }

    /// Returns false if it has been deleted. Without a `secret`, it keeps its own.
    pub async fn update_webhook(&self, webhook: &Webhook, secret: Option<&Encrypted>) -> Result<bool> {
        let update = sql(
            "UPDATE webhooks SET record = $3, value = COALESCE($4, value) WHERE id = $1 AND project = $2",
        );
        self.write_webhook(update, webhook, secret).await
    }

    async fn write_webhook(
        &self,
        write: Statement,
        webhook: &Webhook,
        secret: Option<&Encrypted>,
    ) -> Result<bool> {
        let own = |statement: Statement| statement.bind(&webhook.id).bind(&self.project);
        let write = own(write).bind(serde_json::to_string(webhook)?).bind(secret.map(|it| it.0.as_str()));
        let mut transaction = self.database.begin().await?;
        let exists = write.run(&mut transaction).await?;
        own(sql("DELETE FROM webhook_kinds WHERE webhook = $1 AND project = $2"))
            .run(&mut transaction)
            .await?;
        for kind in if exists && webhook.is_enabled { &webhook.kinds[..] } else { &[] } {
            let insert = own(sql("INSERT INTO webhook_kinds VALUES ($2, $3, $1) ON CONFLICT DO NOTHING"));
            insert.bind(kind.name()).run(&mut transaction).await?;
        }
        transaction.commit().await.map(|()| exists)
    }

    pub async fn delete_webhook(&self, id: &str) -> Result<bool> {
        let mut transaction = self.database.begin().await?;
        let delete = sql("DELETE FROM webhooks WHERE id = $1 AND project = $2").bind(id).bind(&self.project);
        let existed = delete.run(&mut transaction).await?;
        if !existed {
            return transaction.commit().await.map(|()| false);
        }
        for table in ["webhook_kinds", "webhook_deliveries", "webhook_attempts"] {
            let mut delete = sql("DELETE FROM ").bind(id);
            delete.push(table).push(" WHERE webhook = $1");
            delete.run(&mut transaction).await?;
        }
        transaction.commit().await.map(|()| existed)
    }

    pub async fn webhooks(&self) -> Result<Vec<Webhook>> {
        sql("SELECT record FROM webhooks WHERE project = $1")
            .bind(&self.project)
            .records(&self.database)
            .await
    }
}

impl Catalog {
    /// Returns it with the secret that signs its deliveries.
    pub async fn webhook(&self, id: &str) -> Result<Option<(Webhook, Encrypted)>> {
        let query = sql("SELECT record, value FROM webhooks WHERE id = $1").bind(id);
        let Some((record, value)) = query.rows::<(String, String)>(&self.database).await?.pop() else {
            return Ok(None);
        };
        Ok(Some((serde_json::from_str(&record)?, Encrypted(value))))
    }
}
