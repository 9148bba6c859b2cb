//! Connections to PostgreSQL.
//!
//! sqlx's pool pings each connection that it gets back, which doubles the round trips, and waits without end for one
//! whose server has vanished. Here a connection that is not given back is simply closed.

use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_sync::lock;
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection as _, PgConnection};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Error, Result};

const MAX_CONNECTIONS: usize = 8;
/// Limits getting a connection, and each statement.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that has been idle for this long is pinged before use, because its server may have restarted.
const PING_AFTER: Duration = Duration::from_secs(1);
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// These free the locks of a node that is cut off during a transaction, and keep PostgreSQL's notices out of our log.
const SETTINGS: &str = "SET idle_in_transaction_session_timeout = '15s'; SET client_min_messages = warning";

/// The URL may hold a password, so `Debug` shows only its host.
#[derive(Clone)]
pub struct PostgresUrl(Box<PgConnectOptions>);

#[derive(Debug, thiserror::Error)]
#[error("the catalog's URL is malformed: write one like postgres://USER:PASSWORD@HOST/DATABASE")]
pub struct InvalidUrl;

impl FromStr for PostgresUrl {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> std::result::Result<Self, InvalidUrl> {
        let scheme = text.trim().split_once("://").ok_or(InvalidUrl)?.0.to_ascii_lowercase();
        let options = text.trim().parse().ok().filter(|_| ["postgres", "postgresql"].contains(&&*scheme));
        let options: PgConnectOptions = options.ok_or(InvalidUrl)?;
        Ok(Self(options.application_name("aenv").disable_statement_logging().into()))
    }
}

impl std::fmt::Debug for PostgresUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "PostgreSQL at {}", self.0.get_host())
    }
}

impl PostgresUrl {
    pub(super) async fn connect(&self) -> sqlx::Result<PgConnection> {
        let mut raw = self.0.connect().await?;
        sqlx::raw_sql(SETTINGS).execute(&mut raw).await.map(|_| raw)
    }
}

pub(crate) struct Pool {
    url: PostgresUrl,
    /// The connection that has been idle longest comes first.
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    permits: Arc<Semaphore>,
}

pub(crate) struct Connection {
    pub(super) raw: PgConnection,
    pool: Arc<Pool>,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn new(url: PostgresUrl) -> Arc<Self> {
        Arc::new(Self { url, idle: Mutex::default(), permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)) })
    }

    pub(super) async fn take(self: &Arc<Self>) -> Result<Connection> {
        with_timeout(async {
            let _permit = self.permits.clone().acquire_owned().await.map_err(|_| sqlx::Error::PoolClosed)?;
            Ok(Connection { raw: self.reuse_or_connect().await?, pool: self.clone(), _permit })
        })
        .await
    }

    async fn reuse_or_connect(&self) -> sqlx::Result<PgConnection> {
        let idle = lock(&self.idle).pop();
        if let Some((mut raw, since)) = idle
            && (since.elapsed() < PING_AFTER || raw.ping().await.is_ok())
        {
            return Ok(raw);
        }
        self.url.connect().await
    }
}

impl Connection {
    /// Returns the connection to the pool. No statement or transaction may be under way.
    pub(super) fn give_back(self) {
        let mut idle = lock(&self.pool.idle);
        idle.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        idle.push((self.raw, Instant::now()));
    }
}

/// Awaits `work` for at most [`QUERY_TIMEOUT`], and reports every transient failure as [`Error::Unavailable`].
pub(super) fn with_timeout<T>(
    work: impl Future<Output = sqlx::Result<T>>,
) -> impl Future<Output = Result<T>> {
    // The SQLSTATE classes of a lost connection, a deadlock, a lack of resources, a shutdown and an unpromoted standby.
    const TRANSIENT: [&str; 5] = ["08", "40", "53", "57", "25"];
    let is_transient = |code: &str| TRANSIENT.iter().any(|class| code.starts_with(class));
    // sqlx's futures take many kilobytes, which every caller's future would otherwise grow by.
    let work = Box::pin(work);
    async move {
        let cause = match tokio::time::timeout(QUERY_TIMEOUT, work).await {
            Err(_) => format!("no answer within {QUERY_TIMEOUT:?}"),
            Ok(Err(sqlx::Error::Io(error))) => error.to_string(),
            Ok(Err(sqlx::Error::Database(error))) if error.code().is_some_and(|code| is_transient(&code)) => {
                error.message().into()
            }
            Ok(outcome) => return Ok(outcome?),
        };
        Err(Error::Unavailable(cause))
    }
}
