//! Containers, with their networks, volumes and events. The catalog does not look into their records.

use aenv_types::{Id, Sandbox, SandboxId};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::database::{Statement, sql};
use crate::{Catalog, ProjectCatalog, Result, nanoseconds, parse};

pub struct ContainerRow<R, S> {
    pub id: Id,
    pub sandbox_id: SandboxId,
    /// A container that has been removed has none.
    pub name: Option<String>,
    pub record: R,
    pub status: S,
    /// It has none before its create has succeeded, and once it has ended.
    pub sandbox: Option<Sandbox>,
}

pub enum ContainerQuery<'a> {
    /// All that have not been removed, newest first.
    All,
    Named(&'a str),
    /// The first two whose IDs start with this.
    Prefix(&'a str),
    /// Those of a sandbox that have not been removed, oldest first.
    In(&'a SandboxId),
}

pub struct ResourceRow<R> {
    pub name: String,
    pub record: R,
    /// For a volume, the sandbox in which it was last used.
    pub holder: Option<SandboxId>,
}

impl Catalog {
    /// Deletes the rows from before `time` of containers that are removed or whose sandboxes are forgotten, and the events from before it.
    pub async fn forget_containers(&self, time: Timestamp) -> Result<()> {
        for forget in [
            "DELETE FROM containers WHERE created_at < $1 \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE sandboxes.id = containers.sandbox) \
             AND NOT EXISTS (SELECT 1 FROM endings WHERE endings.id = containers.sandbox)",
            "DELETE FROM containers WHERE created_at < $1 AND name IS NULL",
            "DELETE FROM container_events WHERE happened_at < $1",
        ] {
            sql(forget).bind(nanoseconds(time)).run(&self.database).await?;
        }
        let unused = "DELETE FROM container_groups \
            WHERE NOT EXISTS (SELECT 1 FROM containers WHERE containers.sandbox = container_groups.sandbox)";
        sql(unused).run(&self.database).await.map(drop)
    }
}

impl ProjectCatalog {
    /// Returns false if the name is taken.
    pub async fn add_container(
        &self,
        (id, sandbox): (&Id, &SandboxId),
        name: &str,
        record: &impl Serialize,
        status: &impl Serialize,
    ) -> Result<bool> {
        let insert = self
            .scoped("INSERT INTO containers VALUES ($2, $1, $3, $4, $5, $6, 0, $7) ON CONFLICT DO NOTHING");
        let insert = insert.bind(id).bind(name).bind(nanoseconds(Timestamp::now()));
        insert.bind(json(record)?).bind(json(status)?).bind(sandbox).run(&self.database).await
    }

    /// Unlike [`Self::remove_container`], this leaves nothing, so the ID may be tried again.
    pub async fn undo_container(&self, id: &Id) -> Result<()> {
        self.scoped("DELETE FROM containers WHERE project = $1 AND id = $2")
            .bind(id)
            .run(&self.database)
            .await
            .map(drop)
    }

    pub async fn sandbox_of_group(&self, name: &str) -> Result<Option<SandboxId>> {
        let query =
            self.scoped("SELECT sandbox FROM container_groups WHERE project = $1 AND name = $2").bind(name);
        query.rows::<(String,)>(&self.database).await?.pop().map(|(sandbox,)| parse(sandbox)).transpose()
    }

    /// Returns false if the group's sandbox is no longer `old`.
    pub async fn move_group(&self, name: &str, old: Option<&SandboxId>, new: &SandboxId) -> Result<bool> {
        let upsert = self.scoped(
            "INSERT INTO container_groups VALUES ($1, $2, $3) \
             ON CONFLICT (project, name) DO UPDATE SET sandbox = $3 WHERE container_groups.sandbox = $4",
        );
        upsert.bind(name).bind(new).bind(old.map_or("", |old| old.as_str())).run(&self.database).await
    }

    pub async fn containers<R: DeserializeOwned, S: DeserializeOwned>(
        &self,
        wanted: ContainerQuery<'_>,
    ) -> Result<Vec<ContainerRow<R, S>>> {
        let mut query = self.scoped(
            "SELECT containers.id, sandbox, name, containers.record, status, sandboxes.record, node FROM containers \
             LEFT JOIN sandboxes ON sandboxes.id = sandbox WHERE containers.project = $1 AND ",
        );
        match wanted {
            ContainerQuery::All => query.push("name IS NOT NULL ORDER BY created_at DESC"),
            ContainerQuery::In(sandbox) => {
                query.push("sandbox = ").push_value(sandbox).push(" AND name IS NOT NULL ORDER BY created_at")
            }
            ContainerQuery::Named(name) => query.push("name = ").push_value(name),
            ContainerQuery::Prefix(prefix) => query
                .push("containers.id >= ")
                .push_value(prefix)
                .push(" AND containers.id < ")
                .push_value(format!("{prefix}~"))
                .push(" ORDER BY name IS NULL LIMIT 2"),
        };
        let read = |(id, sandbox_id, name, record, status, sandbox, node): (
            String,
            String,
            _,
            String,
            String,
            Option<String>,
            Option<String>,
        )| {
            let node = node.map(parse).transpose()?;
            let sandbox: Option<Sandbox> = sandbox.as_deref().map(serde_json::from_str).transpose()?;
            Ok(ContainerRow {
                id: parse(id)?,
                sandbox_id: parse(sandbox_id)?,
                name,
                record: serde_json::from_str(&record)?,
                status: serde_json::from_str(&status)?,
                sandbox: sandbox.map(|sandbox| Sandbox { node, ..sandbox }),
            })
        };
        query.rows(&self.database).await?.into_iter().map(read).collect()
    }

    pub async fn update_container(&self, id: &Id, record: &impl Serialize) -> Result<()> {
        let update = self
            .scoped("UPDATE containers SET record = $3 WHERE project = $1 AND id = $2 AND name IS NOT NULL");
        update.bind(id).bind(json(record)?).run(&self.database).await.map(drop)
    }

    /// Returns false if the status is no longer that of the revision `old`.
    pub async fn replace_container_status(
        &self,
        id: &Id,
        old: u64,
        (revision, status): (u64, &impl Serialize),
    ) -> Result<bool> {
        let update = self.scoped("UPDATE containers SET status = $3, revision = $4 WHERE project = $1 AND id = $2 AND revision = $5");
        update
            .bind(id)
            .bind(json(status)?)
            .bind(revision.cast_signed())
            .bind(old.cast_signed())
            .run(&self.database)
            .await
    }

    /// Returns false if the name is taken.
    pub async fn rename_container(&self, id: &Id, name: &str) -> Result<bool> {
        let update = self
            .scoped("UPDATE containers SET name = $3 WHERE project = $1 AND id = $2 AND name IS NOT NULL");
        match update.bind(id).bind(name).run(&self.database).await {
            Err(error) if error.violation() == sqlx::error::ErrorKind::UniqueViolation => Ok(false),
            outcome => outcome,
        }
    }

    /// Frees its name, and replaces its record with `remains`. Returns false if another has done so.
    pub async fn remove_container(&self, id: &Id, remains: &impl Serialize) -> Result<bool> {
        let update = self.scoped("UPDATE containers SET name = NULL, record = $3 WHERE project = $1 AND id = $2 AND name IS NOT NULL");
        update.bind(id).bind(json(remains)?).run(&self.database).await
    }

    /// Returns false if the name is taken.
    pub async fn add_resource(&self, kind: &str, name: &str, record: &impl Serialize) -> Result<bool> {
        let insert =
            self.scoped("INSERT INTO container_resources VALUES ($1, $2, $3, $4, '') ON CONFLICT DO NOTHING");
        insert.bind(kind).bind(name).bind(json(record)?).run(&self.database).await
    }

    /// Lists all of a kind, or the one that has `name`.
    pub async fn resources<R: DeserializeOwned>(
        &self,
        kind: &str,
        name: Option<&str>,
    ) -> Result<Vec<ResourceRow<R>>> {
        let mut query = self
            .scoped("SELECT name, record, holder FROM container_resources WHERE project = $1 AND kind = $2")
            .bind(kind);
        match name {
            Some(name) => query.push(" AND name = ").push_value(name),
            None => query.push(" ORDER BY name"),
        };
        let read = |(name, record, holder): (String, String, String)| {
            Ok(ResourceRow { name, record: serde_json::from_str(&record)?, holder: holder.try_into().ok() })
        };
        query.rows(&self.database).await?.into_iter().map(read).collect()
    }

    /// Writes the record, and gives the resource to `holder`. Returns false if the row's holder has changed meanwhile.
    pub async fn update_resource(
        &self,
        kind: &str,
        row: &ResourceRow<impl Serialize>,
        holder: &SandboxId,
    ) -> Result<bool> {
        let update = self.scoped(
            "UPDATE container_resources SET record = $4, holder = $5 WHERE project = $1 AND kind = $2 AND name = $3 AND holder = $6",
        );
        let old = row.holder.as_ref().map_or("", |holder| holder.as_str());
        update
            .bind(kind)
            .bind(&row.name)
            .bind(json(&row.record)?)
            .bind(holder)
            .bind(old)
            .run(&self.database)
            .await
    }

    pub async fn remove_resource(&self, kind: &str, name: &str) -> Result<()> {
        let delete =
            self.scoped("DELETE FROM container_resources WHERE project = $1 AND kind = $2 AND name = $3");
        delete.bind(kind).bind(name).run(&self.database).await.map(drop)
    }

    pub async fn add_container_event(&self, time: Timestamp, record: &impl Serialize) -> Result<()> {
        let insert = self.scoped("INSERT INTO container_events VALUES ($2, $1, $3, $4)").bind(&Id::random());
        insert.bind(nanoseconds(time)).bind(json(record)?).run(&self.database).await.map(drop)
    }

    /// Returns the next batch of events from `time` on, oldest first.
    pub async fn container_events<R: DeserializeOwned>(&self, time: Timestamp) -> Result<Vec<R>> {
        let query = self.scoped(
            "SELECT record FROM container_events WHERE project = $1 AND happened_at >= $2 ORDER BY happened_at LIMIT 1000",
        );
        query.bind(nanoseconds(time)).records(&self.database).await
    }

    fn scoped(&self, statement: &'static str) -> Statement {
        sql(statement).bind(&self.project)
    }
}

fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}
