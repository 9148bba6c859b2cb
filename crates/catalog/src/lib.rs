//! Which sandboxes, templates and builds exist, whose they are and what they are called, in SQLite or PostgreSQL.
//!
//! [`Catalog`] is for the server's own work. What a client asks for goes through its [`ProjectCatalog`].

mod admission;
mod builds;
mod containers;
mod database;
mod deliveries;
mod events;
mod facts;
mod gc_roots;
mod history;
mod intents;
mod jobs;
mod keys;
mod leases;
mod lineage;
mod merge;
mod names;
mod nodes;
mod prefilter;
mod project;
mod quotas;
mod record_entries;
mod requests;
mod reservation;
mod restore;
mod sandboxes;
mod secrets;
mod storage;
mod templates;
mod terminations;
mod volume_edits;
mod volume_rows;
mod volumes;
mod webhooks;
mod window;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use aenv_types::{Id, NodeId};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use sqlx::error::ErrorKind;
use tokio_postgres::error::SqlState;

pub use crate::admission::Demand;
pub use crate::builds::{Build, Line, Progress};
pub use crate::containers::{ContainerQuery, ContainerRow, ResourceRow};
use crate::database::Database;
pub use crate::database::{InvalidUrl, Location, PostgresUrl};
pub use crate::deliveries::{Attempt, AttemptQuery, AttemptStats, Delivery};
pub use crate::events::{EventQuery, LifecycleEvent, LifecycleKind};
pub use crate::gc_roots::RecordRoot;
pub use crate::history::{Gauge, HISTORY_MINUTES, History, Scope, Series, Summary};
pub use crate::jobs::{DueJob, JobState};
pub use crate::keys::{Key, KeyHolder, is_key_shaped, new_secret};
use crate::leases::Leases;
pub use crate::lineage::Lineage;
pub use crate::nodes::{Heartbeat, MembershipStatus};
pub use crate::prefilter::{Fragment, Prefilter};
pub use crate::project::ProjectCatalog;
pub use crate::quotas::{Excess, Quota, Usage};
pub use crate::record_entries::{EntryKey, EntryKind, RecordEntry};
pub use crate::requests::Claim;
pub use crate::reservation::Reservation;
pub use crate::storage::{Evicted, Hold, HoldKind, Shortfall};
pub use crate::templates::{Candidate, TemplateQuery};
pub use crate::volume_edits::{Chunk, Edit, Inode, InodeKind, JournalEntry};
pub use crate::volume_rows::VolumeRows;
pub use crate::volumes::{KnownVolume, Volume};
pub use crate::webhooks::Webhook;
pub use crate::window::Window;

/// How long a cluster's node may go on using a key or a quota that it has read. A change to one waits this long before it
/// returns, so every request after that sees it.
pub const CACHE_TIME: Duration = Duration::from_secs(1);

/// The migrations, in order. A released one never changes, because its checksum is in every catalog.
const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/1.sql"),
    include_str!("../migrations/2.sql"),
    include_str!("../migrations/3.sql"),
    include_str!("../migrations/4.sql"),
    include_str!("../migrations/5.sql"),
    include_str!("../migrations/6.sql"),
    include_str!("../migrations/7.sql"),
    include_str!("../migrations/8.sql"),
    include_str!("../migrations/9.sql"),
    include_str!("../migrations/10.sql"),
    include_str!("../migrations/11.sql"),
    include_str!("../migrations/12.sql"),
    include_str!("../migrations/13.sql"),
    include_str!("../migrations/14.sql"),
    include_str!("../migrations/15.sql"),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the catalog has version {0}, which needs a newer aenv: upgrade it")]
    TooNew(i64),
    #[error("the catalog is not available ({0}): try again")]
    Unavailable(String),
    #[error("it is not this node's any more")]
    NotOwner,
    #[error("the cluster has {0} already, and it is another: delete one of the two")]
    Clash(String),
    #[error("catalog: {0}")]
    Sqlite(#[source] sqlx::Error),
    #[error("catalog: {message}")]
    Postgres { code: SqlState, message: String },
    /// The settings do not fit the database.
    #[error("the catalog cannot be used: {0}")]
    Refused(String),
    #[error("catalog: a record is malformed: {0}")]
    Record(#[from] serde_json::Error),
    #[error("cannot store a record's root: {0}")]
    Root(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::PoolClosed => Self::Unavailable("the server is stopping".into()),
            other => Self::Sqlite(other),
        }
    }
}

impl Error {
    /// Explains the failure of a statement that names this node as an owner after the cluster has expelled it.
    fn unless_expelled(self) -> Self {
        match self.violation() {
            ErrorKind::ForeignKeyViolation => {
                Self::Unavailable("this node was taken for dead, and is about to join again".into())
            }
            _ => self,
        }
    }

    /// The kind of constraint that a statement broke.
    fn violation(&self) -> ErrorKind {
        match self {
            Self::Sqlite(sqlx::Error::Database(error)) => error.kind(),
            Self::Postgres { code, .. } if *code == SqlState::UNIQUE_VIOLATION => ErrorKind::UniqueViolation,
            Self::Postgres { code, .. } if *code == SqlState::FOREIGN_KEY_VIOLATION => {
                ErrorKind::ForeignKeyViolation
            }
            _ => ErrorKind::Other,
        }
    }
}

#[derive(Clone)]
pub struct Catalog {
    database: Database,
    /// For heartbeats, which must never wait behind other work.
    reserved: Database,
    leases: Arc<Leases>,
    /// How many nodes this one knows of.
    node_count: Arc<AtomicUsize>,
    /// The node that opened the catalog.
    node: NodeId,
    /// Identifies this run of the server. It is new at each start.
    run: Id,
}

impl Catalog {
    /// Returns the catalog's version, which is 0 before any server has used it. This migrates nothing.
    pub async fn inspect(location: &Location) -> Result<i64> {
        let version = Database::version_at(location).await?;
        let is_known = usize::try_from(version).is_ok_and(|version| version <= MIGRATIONS.len());
        if is_known { Ok(version) } else { Err(Error::TooNew(version)) }
    }

    /// A node owns nothing in a shared catalog before it has [joined](Self::join).
    pub async fn open(location: &Location, node: NodeId) -> Result<Self> {
        let catalog = Self::on(Database::open(location, MIGRATIONS).await?, node);
        if let Location::File(_) = location {
            catalog.become_sole_node().await?;
        }
        Ok(catalog)
    }

    fn on(database: Database, node: NodeId) -> Self {
        Self {
            reserved: database.reserved(),
            database,
            leases: Arc::default(),
            node_count: Arc::default(),
            node,
            run: Id::random(),
        }
    }

    /// Returns once no node can be using what it read before this call. See [`CACHE_TIME`].
    async fn outwait_caches(&self) {
        if self.is_shared() {
            // The nodes' clocks may run at slightly different rates.
            tokio::time::sleep(CACHE_TIME + CACHE_TIME / 50).await;
        }
    }

    /// Opens the catalog as another node, on the same connections.
    #[cfg(test)]
    fn as_node(&self, node: NodeId) -> Self {
        Self::on(self.database.clone(), node)
    }

    pub fn node(&self) -> &NodeId {
        &self.node
    }

    /// Whether this is a cluster's catalog.
    pub fn is_shared(&self) -> bool {
        self.database.is_shared()
    }

    /// Closes the catalog. SQLite moves its log into the main file and syncs it.
    pub async fn close(&self) {
        self.database.close().await;
    }
}

fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().try_into().unwrap_or(i64::MAX)
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// Parses a column that holds an ID or a project.
fn parse<T: DeserializeOwned>(text: String) -> Result<T> {
    Ok(serde_json::from_value(text.into())?)
}

#[cfg(test)]
mod tests;
