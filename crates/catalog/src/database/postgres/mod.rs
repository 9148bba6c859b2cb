//! Connections to PostgreSQL. One that is not given back to its pool is simply closed.

mod migrate;
mod session;
mod url;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_sync::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) use self::migrate::migrate;
use self::session::{Session, with_timeout};
pub use self::url::{InvalidUrl, PostgresUrl};
use crate::{Error, Result};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The setting frees the locks of a node that is cut off during a transaction.
pub(super) const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '15s'";

pub(crate) struct Pool {
    url: PostgresUrl,
    /// Which of the URL's hosts is tried first.
    host: AtomicUsize,
    /// The connection that has been idle longest comes first.
    idle: Mutex<Vec<(Session, Instant)>>,
    permits: Arc<Semaphore>,
}

pub(crate) struct Connection {
    pub(super) session: Session,
    pool: Arc<Pool>,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub(super) fn new(url: PostgresUrl, size: usize) -> Arc<Self> {
        Arc::new(Self { url, host: 0.into(), idle: Mutex::default(), permits: Semaphore::new(size).into() })
    }

    /// Another pool for the same database.
    pub(super) fn sibling(&self, size: usize) -> Arc<Self> {
        Self::new(self.url.clone(), size)
    }

    pub(super) async fn take(self: &Arc<Self>) -> Result<Connection> {
        with_timeout(async {
            let _permit = self.permits.clone().acquire_owned().await.expect("it is never closed");
            let idle = std::iter::from_fn(|| lock(&self.idle).pop()).find(|(it, _)| !it.client.is_closed());
            let session = match idle {
                Some((session, _)) => session,
                None => self.connect().await?,
            };
            Ok(Connection { session, pool: self.clone(), _permit })
        })
        .await
    }

    /// Connects to the first host that takes writes, beginning with the last that did.
    async fn connect(&self) -> Result<Session> {
        let (hosts, first) = (&self.url.hosts, self.host.load(Relaxed));
        let mut causes = Vec::new();
        for index in (first..hosts.len()).chain(0..first) {
            // The caller may give up during this attempt, and the next must not begin with the same host.
            self.host.store((index + 1) % hosts.len(), Relaxed);
            let opening = Session::open(&self.url, &hosts[index]);
            match tokio::time::timeout(self.url.connect_timeout.unwrap_or(Duration::MAX), opening).await {
                Ok(Err(Error::Unavailable(cause))) => causes.push(cause),
                Err(_) => causes.push(format!("{} does not answer", hosts[index].0)),
                Ok(outcome) => return outcome.inspect(|_| self.host.store(index, Relaxed)),
            }
        }
        Err(Error::Unavailable(causes.join("; ")))
    }

    /// A connection has failed, so its server may have restarted or become a standby. The idle ones would fail in turn.
    pub(super) fn close_idle(&self) {
        lock(&self.idle).clear();
    }
}

impl Connection {
    /// Returns the connection to the pool. No statement or transaction may be under way.
    pub(super) fn give_back(self) {
        let mut idle = lock(&self.pool.idle);
        idle.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        idle.push((self.session, Instant::now()));
    }
}
