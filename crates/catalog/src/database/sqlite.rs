//! A single node's database. Freeing a full disk starts with deleting rows, so this must work on a full disk.
//!
//! It therefore keeps room inside its own files, where nothing else can take it: free pages in the database, and
//! blocks for the write-ahead log. SQLite deletes that log when it closes, and a second link saves its blocks for
//! the next start.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_store::{Ballast, free_bytes, preallocate};
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};

/// Twice the size at which SQLite starts the log over.
const LOG_SIZE: u64 = 8 << 20;
const LOG_HEADER_SIZE: usize = 32;
const FREE_PAGES: i64 = 512;
const PAGE_SIZE: i64 = 4096;
/// Free pages are added only while the disk has this much room.
const MIN_FREE: u64 = 64 << 20;
/// The size of the log's index, which SQLite makes afresh at each start.
const INDEX_SIZE: u64 = 64 << 10;
const BALLAST_SIZE: u64 = 64 * INDEX_SIZE;
const REFILL_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn connect(path: &Path) -> sqlx::Result<SqlitePool> {
    let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
    // SQLite has one writer anyway, and queueing here is quicker than its retries. Connecting again would need room.
    let pool = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false);
    let pool = pool.idle_timeout(None).max_lifetime(None).connect_lazy_with(options.clone());
    open_log(&pool, &Reserve::of(path)).await?;
    pool.set_connect_options(options.synchronous(SqliteSynchronous::Normal));
    Ok(pool)
}

/// Opens the write-ahead log. This is not left to the connect options, because sqlx closes a connection that fails
/// there in the background, which would race with the next attempt.
async fn open_log(pool: &SqlitePool, reserve: &Reserve) -> sqlx::Result<()> {
    const SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA freelist_count";
    loop {
        // If this fails, SQLite makes a new log.
        let _ = reserve.reuse_log();
        let mut connection = pool.acquire().await?;
        let Err(error) = sqlx::query(SETTINGS).execute(&mut *connection).await else { return Ok(()) };
        // Closing deletes the log, and so must be over before the next attempt.
        connection.close().await?;
        if !reserve.ballast.release(INDEX_SIZE, INDEX_SIZE) {
            return Err(error);
        }
    }
}

/// Sets the room aside, and then refills it in the background until `pool` is closed.
pub(super) async fn keep_reserve(path: &Path, pool: SqlitePool) {
    let reserve = Reserve::of(path);
    reserve.refill(&pool).await;
    tokio::spawn(async move {
        while tokio::time::timeout(REFILL_INTERVAL, pool.close_event()).await.is_err() {
            reserve.refill(&pool).await;
        }
    });
}

pub(super) fn has_room_to_spare(path: &Path) -> bool {
    free_bytes(path) > 2 * MIN_FREE
}

pub(super) async fn sync_log(path: &Path) -> sqlx::Result<()> {
    let log = Reserve::of(path).log;
    Ok(tokio::fs::File::open(log).await?.sync_data().await?)
}

struct Reserve {
    log: PathBuf,
    /// The second link to the log.
    kept_log: PathBuf,
    ballast: Ballast,
}

impl Reserve {
    fn of(database: &Path) -> Self {
        let mut log = database.as_os_str().to_owned();
        log.push("-wal");
        Self {
            log: log.into(),
            kept_log: database.with_extension("kept-log"),
            ballast: Ballast::new(database.with_extension("ballast"), BALLAST_SIZE),
        }
    }

    /// Links the kept log into place with its header zeroed. That is safe: SQLite deletes a log only once all of it
    /// is in the database, and treats a log with no header as empty.
    fn reuse_log(&self) -> io::Result<()> {
        let mut kept = File::options().write(true).open(&self.kept_log)?;
        kept.lock()?;
        if self.log.try_exists()? {
            return Ok(());
        }
        kept.write_all(&[0; LOG_HEADER_SIZE])?;
        kept.sync_data()?;
        fs::hard_link(&self.kept_log, &self.log)
    }

    /// What fails for lack of room is tried again the next time.
    async fn refill(&self, pool: &SqlitePool) {
        let _ = self.keep_log();
        self.ballast.refill();
        if free_bytes(&self.log) > MIN_FREE && free_pages(pool).await.is_ok_and(|free| free < FREE_PAGES / 2)
        {
            let _ = add_free_pages(pool).await;
        }
    }

    /// Closing a file drops the process's locks on it, but SQLite has none on the log.
    fn keep_log(&self) -> io::Result<()> {
        let log = File::options().write(true).open(&self.log)?;
        if self.kept_log.metadata().ok().map(|kept| kept.ino()) != Some(log.metadata()?.ino()) {
            let _ = fs::remove_file(&self.kept_log);
            fs::hard_link(&self.log, &self.kept_log)?;
        }
        preallocate(&log, LOG_SIZE)
    }
}

async fn free_pages(pool: &SqlitePool) -> sqlx::Result<i64> {
    sqlx::query_scalar("PRAGMA freelist_count").fetch_one(pool).await
}

/// Grows the database by filling a table and dropping it. In a single transaction, SQLite would never write the pages.
async fn add_free_pages(pool: &SqlitePool) -> sqlx::Result<()> {
    let connection = &mut *pool.acquire().await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS filler (bytes BLOB)").execute(&mut *connection).await?;
    let fill = sqlx::query("INSERT INTO filler VALUES (zeroblob($1))").bind(FREE_PAGES * PAGE_SIZE);
    fill.execute(&mut *connection).await?;
    sqlx::query("DROP TABLE filler").execute(&mut *connection).await?;
    sqlx::query("PRAGMA wal_checkpoint").execute(connection).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_kept_log_is_used_again_and_brings_back_nothing_old() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("catalog.db");
        let log = || Reserve::of(&path).log.metadata().unwrap();

        let pool = connect(&path).await.unwrap();
        sqlx::query("CREATE TABLE notes AS SELECT 'old' AS text").execute(&pool).await.unwrap();
        keep_reserve(&path, pool.clone()).await;
        let first = log().ino();
        pool.close().await;

        // As an earlier release would, which knows nothing of the kept log.
        let other = SqlitePool::connect_with(SqliteConnectOptions::new().filename(&path)).await.unwrap();
        sqlx::query("UPDATE notes SET text = 'new'").execute(&other).await.unwrap();
        other.close().await;

        let pool = connect(&path).await.unwrap();
        let text: String = sqlx::query_scalar("SELECT text FROM notes").fetch_one(&pool).await.unwrap();
        assert_eq!((&*text, log().ino()), ("new", first));
        assert!(log().blocks() * 512 >= LOG_SIZE && free_pages(&pool).await.unwrap() >= FREE_PAGES);
    }
}
