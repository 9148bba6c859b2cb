//! SQLite or PostgreSQL, behind the part of SQL that they share.

mod postgres;
mod sqlite;
mod statement;

use std::path::PathBuf;
use std::sync::Arc;

use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, SqlSafeStr, Sqlite, SqlitePool};

pub use self::postgres::{InvalidUrl, PostgresUrl};
pub(crate) use self::statement::{Statement, Target, Value, sql};
use crate::{Error, Result};

/// With the one for heartbeats, a node has eight connections to PostgreSQL.
pub(crate) const MAX_CONNECTIONS: usize = 7;

/// Where a catalog is.
#[derive(Clone, Debug)]
pub enum Location {
    /// A single node's SQLite file.
    File(PathBuf),
    /// A cluster's database.
    Postgres(PostgresUrl),
}

#[derive(Clone)]
pub(crate) enum Database {
    Sqlite(SqlitePool),
    Postgres(Arc<postgres::Pool>),
}

/// A transaction is rolled back if it is dropped without a commit.
pub(crate) enum Transaction {
    Sqlite(sqlx::Transaction<'static, Sqlite>),
    Postgres(postgres::Connection),
}

impl Database {
    pub(crate) async fn open(location: &Location, migrations: &[&str]) -> Result<Self> {
        match location {
            Location::File(path) => {
                let pool = sqlite::connect(path).await?;
                match Migrator::with_migrations(numbered(migrations, str::to_owned)).run(&pool).await {
                    Ok(()) => sqlite::keep_reserve(path, pool.clone()).await,
                    Err(MigrateError::VersionMissing(version)) => return Err(Error::TooNew(version)),
                    Err(other) => return Err(Error::Sqlite(other.into())),
                }
                Ok(Self::Sqlite(pool))
            }
            Location::Postgres(url) => {
                let pool = postgres::Pool::new(url.clone(), MAX_CONNECTIONS);
                // Text sorts by its bytes, as in SQLite, whatever the database's locale.
                let migrations = numbered(migrations, |text| text.replace(" TEXT", r#" TEXT COLLATE "C""#));
                postgres::migrate(&pool, &migrations).await?;
                Ok(Self::Postgres(pool))
            }
        }
    }

    /// The same database, on a connection that no other work can take.
    pub(crate) fn reserved(&self) -> Self {
        match self {
            Self::Sqlite(_) => self.clone(),
            Self::Postgres(pool) => Self::Postgres(pool.sibling(1)),
        }
    }

    /// Reads the schema's version. This changes nothing, so it is safe beside a server of any version.
    pub(crate) async fn version_at(location: &Location) -> Result<i64> {
        const VERSION: &str = "SELECT COALESCE(MAX(version), 0) FROM _sqlx_migrations";
        match location {
            Location::File(path) if !path.try_exists()? => Ok(0),
            Location::File(path) => {
                let options = SqliteConnectOptions::new().filename(path).read_only(true);
                sql(VERSION).value(&Self::Sqlite(SqlitePool::connect_with(options).await?)).await
            }
            Location::Postgres(url) => {
                let database = Self::Postgres(postgres::Pool::new(url.clone(), 1));
                let exists =
                    sql("SELECT to_regclass('_sqlx_migrations') IS NOT NULL").value(&database).await?;
                if exists { sql(VERSION).value(&database).await } else { Ok(0) }
            }
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// Whether there is room for rows that nothing depends on. They must not use up the reserve of a full disk.
    pub(crate) fn has_room_to_spare(&self) -> bool {
        match self {
            Self::Sqlite(pool) => sqlite::has_room_to_spare(pool.connect_options().get_filename()),
            Self::Postgres(_) => true,
        }
    }

    /// Makes all that has been committed survive a power cut. PostgreSQL does that at each commit.
    pub(crate) async fn sync(&self) -> Result<()> {
        match self {
            Self::Sqlite(pool) => Ok(sqlite::sync_log(pool.connect_options().get_filename()).await?),
            Self::Postgres(_) => Ok(()),
        }
    }

    /// Changes one of SQLite's settings. PostgreSQL's are its operator's to change.
    pub(crate) async fn tune_sqlite(&self, pragma: &'static str) -> Result<()> {
        if self.is_shared() { Ok(()) } else { sql(pragma).run(self).await.map(drop) }
    }

    pub(crate) async fn begin(&self) -> Result<Transaction> {
        match self {
            Self::Sqlite(pool) => Ok(Transaction::Sqlite(pool.begin().await?)),
            Self::Postgres(pool) => {
                let connection = pool.take().await?;
                connection.session.batch(postgres::BEGIN).await.inspect_err(|_| pool.close_idle())?;
                Ok(Transaction::Postgres(connection))
            }
        }
    }

    pub(crate) async fn close(&self) {
        if let Self::Sqlite(pool) = self {
            pool.close().await;
        }
    }
}

impl Transaction {
    pub(crate) async fn commit(self) -> Result<()> {
        match self {
            Self::Sqlite(transaction) => transaction.commit().await?,
            Self::Postgres(connection) => {
                connection.session.batch("COMMIT").await.map(|()| connection.give_back())?
            }
        }
        Ok(())
    }
}

fn numbered(migrations: &[&str], adapt: impl Fn(&str) -> String) -> Vec<Migration> {
    let migration = |(version, text): (i64, &&str)| {
        let text = AssertSqlSafe(adapt(text)).into_sql_str();
        Migration::new(version, "schema".into(), MigrationType::Simple, text, false)
    };
    (1..).zip(migrations).map(migration).collect()
}
