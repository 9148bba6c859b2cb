//! Migrations on PostgreSQL. They are noted in the table that sqlx keeps on SQLite, with the same checksums.

use std::sync::Arc;

use sqlx::migrate::Migration;
use tokio_postgres::types::Type;

use super::Pool;
use crate::{Error, Result};

/// The lock ends with the transaction, so it works behind a pooler. Its number spells `aenv`.
const BEGIN: &str = "BEGIN; SELECT pg_advisory_xact_lock(1634037366); \
    CREATE TABLE IF NOT EXISTS _sqlx_migrations (version BIGINT PRIMARY KEY, description TEXT NOT NULL, \
    installed_on TIMESTAMPTZ NOT NULL DEFAULT now(), success BOOLEAN NOT NULL, checksum BYTEA NOT NULL, \
    execution_time BIGINT NOT NULL)";

/// This has no timeout, because an index on a large table takes long.
pub(crate) async fn migrate(pool: &Arc<Pool>, migrations: &[Migration]) -> Result<()> {
    let connection = pool.take().await?;
    let client = &connection.session.client;
    client.batch_execute(BEGIN).await?;
    let applied =
        client.query_typed("SELECT version, checksum FROM _sqlx_migrations ORDER BY 1 DESC", &[]).await?;
    for row in &applied {
        let version = row.try_get(0)?;
        let own = migrations.iter().find(|own| own.version == version).ok_or(Error::TooNew(version))?;
        if *own.checksum != *row.try_get::<_, &[u8]>(1)? {
            return Err(Error::Refused(format!("its migration {version} is not this release's")));
        }
    }
    for Migration { version, sql, checksum, .. } in &migrations[applied.len()..] {
        client.batch_execute(sql.as_str()).await?;
        let note = "INSERT INTO _sqlx_migrations VALUES ($1, 'schema', now(), TRUE, $2, 0)";
        client.execute_typed(note, &[(version, Type::INT8), (&&checksum[..], Type::BYTEA)]).await?;
    }
    client.batch_execute("COMMIT").await?;
    connection.give_back();
    Ok(())
}
