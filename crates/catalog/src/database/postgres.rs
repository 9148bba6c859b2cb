//! Connections to PostgreSQL.
//!
//! sqlx's pool pings each connection that it gets back, which doubles the round trips, and waits without end for one
//! whose server has vanished. Here a connection that is not given back is simply closed.

use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection as _, PgConnection};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Error, Result};

const MAX_CONNECTIONS: usize = 8;
/// For a connection, and for each statement.
const TIMEOUT: Duration = Duration::from_secs(10);
/// One that has been idle for longer may have missed a restart of its server.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
const KEPT_FOR: Duration = Duration::from_secs(60);
/// So that a node that is cut off in a transaction does not keep its locks, and notices stay out of our log.
const SETTINGS: &str = "SET idle_in_transaction_session_timeout = '15s'; SET client_min_messages = warning";

/// It may hold a password, so it does not print.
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
    pub(super) async fn connect(&self) -> Result<PgConnection> {
        bounded(self.open()).await
    }

    async fn open(&self) -> sqlx::Result<PgConnection> {
        let mut raw = self.0.connect().await?;
        sqlx::raw_sql(SETTINGS).execute(&mut raw).await.map(|_| raw)
    }
}

pub(crate) struct Pool {
    url: PostgresUrl,
    /// The longest idle first.
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    places: Arc<Semaphore>,
}

pub(crate) struct Connection {
    pub(super) raw: PgConnection,
    pool: Arc<Pool>,
    _place: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn new(url: PostgresUrl) -> Arc<Self> {
        Arc::new(Self { url, idle: Mutex::default(), places: Arc::new(Semaphore::new(MAX_CONNECTIONS)) })
    }

    pub(super) async fn take(self: &Arc<Self>) -> Result<Connection> {
        bounded(async {
            let _place = self.places.clone().acquire_owned().await.map_err(|_| sqlx::Error::PoolClosed)?;
            Ok(Connection { raw: self.reuse_or_connect().await?, pool: self.clone(), _place })
        })
        .await
    }

    async fn reuse_or_connect(&self) -> sqlx::Result<PgConnection> {
        let idle = self.idle().pop();
        if let Some((mut raw, since)) = idle
            && (since.elapsed() < TRUSTED_FOR || raw.ping().await.is_ok())
        {
            return Ok(raw);
        }
        self.url.open().await
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(PgConnection, Instant)>> {
        self.idle.lock().expect("no holder panics")
    }
}

impl Connection {
    /// Only with no statement and no transaction under way.
    pub(super) fn give_back(self) {
        let mut idle = self.pool.idle();
        idle.retain(|(_, since)| since.elapsed() < KEPT_FOR);
        idle.push((self.raw, Instant::now()));
    }
}

/// Tells the failures that pass from those that do not.
pub(super) fn bounded<T>(work: impl Future<Output = sqlx::Result<T>>) -> impl Future<Output = Result<T>> {
    // A lost connection, a deadlock, a lack of resources, a shutdown, and a standby that is not yet promoted.
    const PASSING: [&str; 5] = ["08", "40", "53", "57", "25"];
    let passes = |code: &str| PASSING.iter().any(|class| code.starts_with(class));
    // sqlx's futures take many kilobytes, which every caller's future would otherwise grow by.
    let work = Box::pin(work);
    async move {
        let cause = match tokio::time::timeout(TIMEOUT, work).await {
            Err(_) => format!("no answer within {TIMEOUT:?}"),
            Ok(Err(sqlx::Error::Io(error))) => error.to_string(),
            Ok(Err(sqlx::Error::Database(error))) if error.code().is_some_and(|code| passes(&code)) => {
                error.message().into()
            }
            Ok(outcome) => return Ok(outcome?),
        };
        Err(Error::Unavailable(cause))
    }
}
