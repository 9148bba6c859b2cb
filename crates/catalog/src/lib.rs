//! Which sandboxes, templates and builds exist, and what they are called, in SQLite.

mod builds;
mod names;
mod records;
mod requests;
mod restore;
mod roots;
mod sandboxes;
mod templates;
mod window;

use std::path::Path;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{SqlSafeStr, SqlitePool};

pub use crate::builds::{Build, Line, Progress};
pub use crate::records::{
    Captures, Egress, Ingress, Keep, OnTimeout, Retention, Sandbox, Settings, Source, State, Template,
};
pub use crate::requests::Claim;
pub use crate::restore::Restoring;
pub use crate::templates::TemplateQuery;
pub use crate::window::Window;

/// Applied in order. A released one never changes: its checksum is in every catalog.
const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/1.sql"),
    include_str!("../migrations/2.sql"),
    include_str!("../migrations/3.sql"),
    include_str!("../migrations/4.sql"),
    include_str!("../migrations/5.sql"),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the catalog has version {0}, which needs a newer aenv: upgrade it")]
    TooNew(i64),
    #[error("catalog: {0}")]
    Sql(#[from] sqlx::Error),
    #[error("catalog: a record is malformed: {0}")]
    Record(#[from] serde_json::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Catalog {
    pool: SqlitePool,
}

impl Catalog {
    pub async fn open(path: &Path) -> Result<Self> {
        let catalog = Self::open_with(path, MIGRATIONS).await?;
        catalog.fill_template_columns().await?;
        catalog.fill_sandbox_columns().await?;
        Ok(catalog)
    }

    async fn open_with(path: &Path, migrations: &[&'static str]) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Normal);
        // SQLite has one writer anyway, and queueing here is quicker than its retries.
        let pool = SqlitePoolOptions::new()
            .max_connections(1)
            .test_before_acquire(false)
            .connect_with(options)
            .await?;
        let migration = |(version, sql): (i64, &&'static str)| {
            Migration::new(version, "schema".into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        match Migrator::with_migrations((1..).zip(migrations).map(migration).collect()).run(&pool).await {
            Ok(()) => Ok(Self { pool }),
            Err(MigrateError::VersionMissing(version)) => Err(Error::TooNew(version)),
            Err(other) => Err(Error::Sql(other.into())),
        }
    }

    /// Moves everything into the main file and syncs it.
    pub async fn close(&self) {
        self.pool.close().await;
    }
}

fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().try_into().unwrap_or(i64::MAX)
}

fn parse<T: DeserializeOwned>(rows: Vec<String>) -> Result<Vec<T>> {
    rows.iter().map(|row| Ok(serde_json::from_str(row)?)).collect()
}

#[cfg(test)]
mod tests {
    use aenv_store::Id;
    use sqlx::query;

    use super::*;

    const SANDBOX_V1: &str = r#"{"id":"a","snapshot":"b","state":{"parked":{"since":"2026-01-01T00:00:00Z","time_left":{"secs":5,"nanos":0}}},"access_token":"t","started_at":"2026-01-01T00:00:00Z","settings":{"template":"c","template_name":"base","shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"metadata":{"k":"v"},"env":{},"on_timeout":"kill"}}"#;
    const TEMPLATE_V1: &str = r#"{"id":"a","snapshot":"b","shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"source":{"sandbox":"c"},"created_at":"2026-01-01T00:00:00Z"}"#;

    fn template(name: &str) -> Template {
        Template { id: Id::random(), names: vec![name.into()], ..serde_json::from_str(TEMPLATE_V1).unwrap() }
    }

    #[tokio::test]
    async fn a_version_1_catalog_opens() {
        let directory = tempfile::tempdir().unwrap();
        let (path, sandbox) =
            (directory.path().join("db"), serde_json::from_str::<Sandbox>(SANDBOX_V1).unwrap());
        let old = Catalog::open_with(&path, &MIGRATIONS[..1]).await.unwrap();
        query("INSERT INTO sandboxes VALUES ('a', $1)").bind(SANDBOX_V1).execute(&old.pool).await.unwrap();
        query("INSERT INTO templates VALUES ('a', $1)").bind(TEMPLATE_V1).execute(&old.pool).await.unwrap();

        let catalog = Catalog::open(&path).await.unwrap();
        assert_eq!(catalog.sandboxes_in(Window::newest(1), Some(true)).await.unwrap(), [sandbox]);
        let from_c = TemplateQuery {
            sandbox: Some("c".into()),
            window: Window::newest(1),
            ..TemplateQuery::default()
        };
        assert_eq!(catalog.templates(from_c).await.unwrap(), [serde_json::from_str(TEMPLATE_V1).unwrap()]);
    }

    #[tokio::test]
    async fn a_name_moves_and_never_hides_an_id() {
        let directory = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&directory.path().join("db")).await.unwrap();
        let (old, new) = (template("it's"), template("it's"));
        for template in [&old, &new, &template(old.id.as_str())] {
            catalog.add_template(template).await.unwrap();
        }
        assert_eq!(catalog.template("it's").await.unwrap().as_ref(), Some(&new));
        assert_eq!(catalog.template(old.id.as_str()).await.unwrap(), Some(Template { names: vec![], ..old }));
        catalog.delete_template(&new.id).await.unwrap();
        assert_eq!(catalog.template("it's").await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_newer_catalog_asks_for_an_upgrade() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        let catalog = Catalog::open(&path).await.unwrap();
        query("UPDATE _sqlx_migrations SET version = 99 WHERE version = 1")
            .execute(&catalog.pool)
            .await
            .unwrap();
        assert!(matches!(Catalog::open(&path).await, Err(Error::TooNew(99))));
    }
}
