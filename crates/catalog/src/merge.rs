//! Adding a single node's catalog to a cluster's.

use serde_json::Value as Json;

use crate::database::{Statement, Transaction, Value, sql};
use crate::history::ADD_TO_HISTORY;
use crate::{Catalog, Error, Result};

const BATCH: i64 = 1000;

struct Table {
    name: &'static str,
    /// The columns that name a node are left out, because nothing runs and everything is in the store.
    columns: &'static [(&'static str, Kind)],
    /// What to call a row in an error if the cluster has a different row with its key. With `None`, equal keys mean
    /// equal things, and the cluster's row stays.
    clash: Option<&'static str>,
}

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Integer,
    Flag,
}

macro_rules! table {
    ($name:literal, $clash:expr, $($column:ident $kind:ident),*) => {
        Table { name: $name, clash: $clash, columns: &[$((stringify!($column), Kind::$kind)),*] }
    };
}

/// Each table comes after those that it refers to.
const TABLES: [Table; 31] = [
    table!("api_keys", Some("the key"), name Text, id Text, hash Text, record Text),
    table!("quotas", Some("a quota for the project"), project Text, record Text),
    table!("templates", None, id Text, record Text, created_at Integer, sandbox Text, used_at Integer,
        family Text, project Text, founder Text),
    table!("names", Some("a template named"), name Text, project Text, template Text),
    table!("published", None, project Text, family Text),
    table!("builds", None, id Text, record Text, family Text, created_at Integer, has_ended Flag, project Text),
    table!("build_logs", None, build Text, position Integer, record Text),
    table!("build_jobs", None, build Text, input Text, crashes Integer),
    table!("stored_objects", None, project Text, id Text, bytes Integer, holds Integer),
    table!("storage_holds", None, project Text, id Text, kind Text, objects Text, template Text, used_at Integer,
        expires_at Integer),
    table!("sandboxes", None, id Text, record Text, expires_at Integer, started_at Integer, is_paused Flag,
        project Text, vcpus Integer, memory_mib Integer, access_token Text, founder Text),
    table!("endings", None, id Text, record Text, project Text, started_at Integer, ended_at Integer,
        founder Text),
    table!("record_entries", None, sandbox Text, kind Text, id Text, project Text, happened_at Integer,
        is_final Flag, entry Text),
    table!("template_expiries", None, id Text, expires_at Integer),
    table!("ancestors", None, id Text, project Text, founder Text, parent Text),
    table!("requests", None, project Text, key Text, fingerprint Text, reply Text, received_at Integer),
    table!("containers", Some("a container named"), name Text, id Text, project Text, created_at Integer, record Text,
        status Text, revision Integer, sandbox Text),
    table!("container_groups", Some("a group of containers named"), name Text, project Text, sandbox Text),
    table!("container_resources", Some("a network or a volume named"), name Text, project Text, kind Text,
        record Text, holder Text),
    table!("secrets", Some("a secret named"), name Text, project Text, id Text, reference Text, created_at Integer,
        version Integer, record Text, value Text),
    table!("authorities", None, project Text, value Text),
    table!("events", None, id Text, project Text, sandbox Text, kind Text, happened_at Integer, record Text),
    table!("webhooks", None, id Text, project Text, record Text, value Text),
    table!("webhook_kinds", None, project Text, kind Text, webhook Text),
    table!("webhook_deliveries", None, webhook Text, event Text, attempts Integer, due_at Integer),
    table!("webhook_attempts", None, id Text, webhook Text, event Text, attempted_at Integer, has_failed Flag,
        millis Integer, record Text),
    table!("volumes", Some("a volume named"), name Text, id Text, project Text, changed_at Integer,
        max_bytes Integer, used_bytes Integer, revision Integer, journal_since Integer),
    table!("volume_inodes", None, volume Text, number Integer, unnamed_at Integer, record Text),
    table!("volume_entries", None, volume Text, directory Integer, name Text, inode Integer, position Integer),
    table!("volume_chunks", None, volume Text, inode Integer, position Integer, object Text, length Integer),
    table!("history", None, scope Text, minute Integer, series Text, samples Integer, total Integer, largest Integer),
];

impl Catalog {
    pub async fn has_merged(&self, single: &Self) -> Result<bool> {
        Ok(self.fact(&merge_marker(single)).await?.is_some())
    }

    /// Copies all of `single`, a catalog file that no server is using, in one transaction.
    ///
    /// A second call does nothing, or it would bring back what has since been deleted or revoked in the cluster.
    pub async fn merge(&self, single: &Self) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        let note = sql("INSERT INTO facts VALUES ($1, '') ON CONFLICT DO NOTHING").bind(merge_marker(single));
        if !note.run(&mut transaction).await? {
            return transaction.commit().await;
        }
        for table in &TABLES {
            let mut after = 0;
            while let batch @ [.., (last, _)] =
                &table.batch(after).rows::<(i64, String)>(&single.database).await?[..]
            {
                for (_, row) in batch {
                    table.add(serde_json::from_str(row)?, &mut transaction).await?;
                }
                after = *last;
            }
        }
        // These facts name the GC roots of adopted records, and hold projects' logins.
        let roots =
            sql("SELECT name, value FROM facts WHERE name LIKE 'root %' OR name LIKE 'project login %'");
        for (name, value) in roots.rows::<(String, String)>(&single.database).await? {
            let copy = sql("INSERT INTO facts VALUES ($1, $2) ON CONFLICT DO NOTHING");
            copy.bind(name).bind(value).run(&mut transaction).await?;
        }
        transaction.commit().await
    }
}

fn merge_marker(single: &Catalog) -> String {
    format!("merged {}", single.node)
}

impl Table {
    fn batch(&self, after: i64) -> Statement {
        let mut query = sql("SELECT rowid, json_array(");
        self.list_columns(&mut query).push(") FROM ").push(self.name);
        query.push(" WHERE rowid > ").push_value(after).push(" ORDER BY rowid LIMIT ").push_value(BATCH);
        query
    }

    async fn add(&self, row: Vec<Json>, transaction: &mut Transaction) -> Result<()> {
        let mut insert = sql("INSERT INTO ");
        self.list_columns(insert.push(self.name).push(" (")).push(") VALUES (");
        self.list_values(&mut insert, &row).push(") ");
        insert.push(if self.name == "history" { ADD_TO_HISTORY } else { "ON CONFLICT DO NOTHING" });
        let (false, Some(what)) = (insert.run(&mut *transaction).await?, self.clash) else { return Ok(()) };

        let mut same = sql("SELECT EXISTS (SELECT 1 FROM ");
        self.list_columns(same.push(self.name).push(" WHERE (")).push(") = (");
        self.list_values(&mut same, &row).push("))");
        if same.value(transaction).await? { Ok(()) } else { Err(Error::Clash(format!("{what} {}", row[0]))) }
    }

    fn list_columns<'a>(&self, statement: &'a mut Statement) -> &'a mut Statement {
        for (index, (column, _)) in self.columns.iter().enumerate() {
            statement.push(if index == 0 { "" } else { ", " }).push(column);
        }
        statement
    }

    fn list_values<'a>(&self, statement: &'a mut Statement, row: &[Json]) -> &'a mut Statement {
        for (index, ((_, kind), value)) in self.columns.iter().zip(row).enumerate() {
            statement.push(if index == 0 { "" } else { ", " }).push_value(match kind {
                Kind::Text => value.as_str().into(),
                Kind::Integer => value.as_i64().into(),
                Kind::Flag => Value::Flag(value == 1),
            });
        }
        statement
    }
}

#[cfg(test)]
mod tests {

    use aenv_types::NodeId;

    use super::*;
    use crate::tests::{SANDBOX_V1, open, template};
    use crate::{Location, Window};
    use aenv_types::{Project, Sandbox};

    async fn single() -> (tempfile::TempDir, Catalog) {
        let directory = tempfile::tempdir().unwrap();
        let catalog =
            Catalog::open(&Location::File(directory.path().join("db")), NodeId::random()).await.unwrap();
        (directory, catalog)
    }

    #[tokio::test]
    async fn all_arrives_or_nothing_does() {
        let ((_place, cluster), (_file, single), project) =
            (open().await, single().await, Project::default());
        let sandbox: Sandbox = serde_json::from_str(SANDBOX_V1).unwrap();
        let (mine, theirs) = (template("app"), template("app"));
        let (_, secret) = single.create_key("ci".into(), project.clone()).await.unwrap().unwrap();
        single.add_sandbox(&sandbox).await.unwrap();
        single.of(&project).add_template(&mine).await.unwrap();
        cluster.of(&project).add_template(&theirs).await.unwrap();

        let refusal = cluster.merge(&single).await.unwrap_err().to_string();
        assert!(refusal.contains(r#"a template named "app""#), "{refusal}");
        assert_eq!(cluster.key_with_secret(&secret).await.unwrap(), None);

        cluster.of(&project).delete_template(&theirs.id).await.unwrap();
        assert!(!cluster.has_merged(&single).await.unwrap());
        cluster.merge(&single).await.unwrap();
        assert!(cluster.key_with_secret(&secret).await.unwrap().is_some());
        assert_eq!(cluster.of(&project).template("app").await.unwrap(), Some(mine));
        assert_eq!(
            cluster
                .of(&project)
                .sandboxes_in(Window::newest(9), Some(true), &Default::default())
                .await
                .unwrap(),
            [sandbox]
        );

        sql("DELETE FROM api_keys").run(&cluster.database).await.unwrap();
        cluster.merge(&single).await.unwrap();
        assert_eq!(cluster.key_with_secret(&secret).await.unwrap(), None, "a repeat revives nothing");
    }

    #[tokio::test]
    async fn no_table_or_column_is_forgotten() {
        let (_file, single) = single().await;
        let columns = sql("SELECT tables.name || '.' || columns.name \
             FROM sqlite_schema AS tables, pragma_table_info(tables.name) AS columns WHERE tables.type = 'table' \
             AND tables.name NOT IN ('_sqlx_migrations', 'nodes', 'facts', 'chores', 'uploads', 'reservations', 'intents', \
             'build_vms', 'storage_locks', 'container_events', 'volume_outbox', 'quota_headroom', \
             'history_writers') \
             AND columns.name NOT IN ('node', 'staged_on', 'run') ORDER BY 1");
        let merged =
            |table: &'static Table| table.columns.iter().map(|(name, _)| format!("{}.{name}", table.name));
        let mut merged: Vec<_> = TABLES.iter().flat_map(merged).collect();
        merged.sort();
        assert_eq!(merged, columns.column::<String>(&single.database).await.unwrap());
    }
}
