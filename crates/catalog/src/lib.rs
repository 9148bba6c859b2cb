//! Which sandboxes, templates and builds exist, whose they are and what they are called, in SQLite.
//!
//! [`Catalog`] is for the server's own work. What a client asks for goes through its [`ProjectCatalog`].

mod builds;
mod endings;
mod intents;
mod keys;
mod names;
mod project;
mod quotas;
mod records;
mod requests;
mod restore;
mod roots;
mod sandboxes;
mod templates;
mod window;

use std::path::Path;

use aenv_store::Id;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{SqlSafeStr, SqlitePool};

pub use crate::builds::{Build, Line, Progress};
pub use crate::endings::{Ended, Ending, Reason};
pub use crate::keys::{Key, new_secret};
pub use crate::project::{InvalidLabel, Project, ProjectCatalog, parse_label};
pub use crate::quotas::{Demand, Excess, Quota, Reservation, Usage};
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
    include_str!("../migrations/6.sql"),
    include_str!("../migrations/7.sql"),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the catalog has version {0}, which needs a newer aenv: upgrade it")]
    TooNew(i64),
    #[error("catalog: {0}")]
    Sql(#[from] sqlx::Error),
    #[error("catalog: a record is malformed: {0}")]
    Record(#[from] serde_json::Error),
    #[error("cannot store a record's root: {0}")]
    Root(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Catalog {
    pool: SqlitePool,
    /// The one that has opened it.
    node: Id,
}

impl Catalog {
    pub async fn open(path: &Path, node: Id) -> Result<Self> {
        let catalog = Self { pool: Self::connect(path, MIGRATIONS).await?, node };
        catalog.forget_reservations().await?;
        catalog.fill_template_columns().await?;
        catalog.fill_sandbox_columns().await?;
        Ok(catalog)
    }

    async fn connect(path: &Path, migrations: &[&'static str]) -> Result<SqlitePool> {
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
            Ok(()) => Ok(pool),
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
    use sqlx::{query, raw_sql};
    use tempfile::TempDir;

    use super::*;

    pub(crate) const SANDBOX_V1: &str = r#"{"id":"a","snapshot":"b","state":{"parked":{"since":"2026-01-01T00:00:00Z","time_left":{"secs":5,"nanos":0}}},"access_token":"t","started_at":"2026-01-01T00:00:00Z","settings":{"template":"c","template_name":"base","shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"metadata":{"k":"v"},"env":{},"on_timeout":"kill"}}"#;
    const TEMPLATE_V1: &str = r#"{"id":"a","snapshot":"b","shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"source":{"sandbox":"c"},"created_at":"2026-01-01T00:00:00Z"}"#;

    pub(crate) async fn open() -> (TempDir, Catalog) {
        let directory = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&directory.path().join("db"), Id::random()).await.unwrap();
        (directory, catalog)
    }

    fn template(name: &str) -> Template {
        Template { id: Id::random(), names: vec![name.into()], ..serde_json::from_str(TEMPLATE_V1).unwrap() }
    }

    #[tokio::test]
    async fn a_version_1_catalog_opens() {
        let directory = tempfile::tempdir().unwrap();
        let (path, sandbox) =
            (directory.path().join("db"), serde_json::from_str::<Sandbox>(SANDBOX_V1).unwrap());
        let old = Catalog::connect(&path, &MIGRATIONS[..1]).await.unwrap();
        query("INSERT INTO sandboxes VALUES ('a', $1)").bind(SANDBOX_V1).execute(&old).await.unwrap();
        query("INSERT INTO templates VALUES ('a', $1)").bind(TEMPLATE_V1).execute(&old).await.unwrap();

        let catalog = Catalog::open(&path, Id::random()).await.unwrap().of(&Project::default());
        assert_eq!(catalog.sandboxes_in(Window::newest(1), Some(true)).await.unwrap(), [sandbox]);
        let from_c = TemplateQuery {
            sandbox: Some("c".into()),
            window: Window::newest(1),
            ..TemplateQuery::default()
        };
        assert_eq!(catalog.templates(from_c).await.unwrap(), [serde_json::from_str(TEMPLATE_V1).unwrap()]);
    }

    #[tokio::test]
    async fn all_of_a_version_5_catalog_is_the_default_projects() {
        const BUILD: &str = r#"{"id":"d","family":"app","names":[],"shape":{"vcpus":1,"memory_mib":256,"disk_mib":64},"progress":"ready","created_at":"2026-01-01T00:00:00Z","updated_at":"2026-01-01T00:00:00Z"}"#;
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        let old = Catalog::connect(&path, &MIGRATIONS[..5]).await.unwrap();
        let running = SANDBOX_V1.replace(r#""parked":{"since""#, r#""running":{"deadline""#);
        for (sql, record) in [
            ("INSERT INTO sandboxes VALUES ('a', $1, NULL, 1, FALSE)", running.as_str()),
            ("INSERT INTO templates VALUES ('a', $1, 1, 'c', 1, NULL)", TEMPLATE_V1),
            ("INSERT INTO builds VALUES ('d', $1, 'app', 1, TRUE)", BUILD),
        ] {
            query(sql).bind(record).execute(&old).await.unwrap();
        }
        let rest = "INSERT INTO names VALUES ('app', 'a'); INSERT INTO published VALUES ('app'); \
            INSERT INTO requests VALUES ('key', 'same', 'reply', 0)";
        raw_sql(rest).execute(&old).await.unwrap();

        let catalog = Catalog::open(&path, Id::random()).await.unwrap();
        for (project, has) in [("default", true), ("other", false)] {
            let own = catalog.of(&project.to_owned().try_into().unwrap());
            let found = [
                own.sandbox(&"a".to_owned().try_into().unwrap()).await.unwrap().is_some(),
                own.usage().await.unwrap().memory_mib == 256,
                own.template("a").await.unwrap().is_some(),
                own.template("app").await.unwrap().is_some(),
                own.is_published("app").await.unwrap(),
                own.builds_of("app").await.unwrap().len() == 1,
                own.claim("key", "same", Timestamp::UNIX_EPOCH).await.unwrap() != Claim::Granted,
            ];
            assert_eq!(found, [has; 7], "{project}");
        }
    }

    #[tokio::test]
    async fn a_name_moves_and_never_hides_an_id() {
        let (_directory, catalog) = open().await;
        let catalog = catalog.of(&Project::default());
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
        let catalog = Catalog::open(&path, Id::random()).await.unwrap();
        query("UPDATE _sqlx_migrations SET version = 99 WHERE version = 1")
            .execute(&catalog.pool)
            .await
            .unwrap();
        assert!(matches!(Catalog::open(&path, Id::random()).await, Err(Error::TooNew(99))));
    }
}
