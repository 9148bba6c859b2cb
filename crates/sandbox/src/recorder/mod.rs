//! The record of each sandbox: its commands and their results, and what happened to it.
//!
//! No call waits for the record. Entries queue here, and go to the catalog in batches.

mod commands;
mod queue;
mod read;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_api_types::record::{Event, EventKind};
use aenv_catalog::{Catalog, EntryKey, EntryKind, RecordEntry};
use aenv_sync::lock;
use aenv_types::{Project, SandboxId, random_hex};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use self::commands::{CommandLog, NewCommand};
use self::queue::Queue;
pub(crate) use self::read::read;

/// How many entries of each kind a record shows.
const MAX_ENTRIES: u32 = 2000;
/// One entry in this many trims its record, so that no count has to follow a sandbox from node to node.
const TRIM_ODDS: u32 = 200;
const BATCH: usize = 50;
/// The loss of a host loses the entries of this last moment.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// After a reload the next process serves the records, and cannot flush this one's queue.
const RETIRED_INTERVAL: Duration = Duration::from_millis(20);
/// A flush waits no longer for the catalog. The entries are then written later.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Recorder {
    catalog: Catalog,
    queue: Mutex<Queue>,
    writing: tokio::sync::Mutex<()>,
}

/// Whose record an entry goes to.
pub(crate) type Owner<'a> = (&'a Project, &'a SandboxId);

impl Recorder {
    /// The queue has its file in `directory`.
    pub(crate) fn new(catalog: Catalog, directory: &Path) -> Self {
        Self { catalog, queue: Queue::open(directory).into(), writing: Default::default() }
    }

    pub(crate) fn add_event(&self, owner: Owner<'_>, event: &Event) {
        self.add(owner, (EntryKind::Transition, &random_hex(8)), event.at, true, event);
    }

    /// A later count of the same `counter` and `destination` replaces this one. An event without a destination says
    /// that some are missing.
    pub(crate) fn add_refusal(
        &self,
        owner: Owner<'_>,
        counter: &str,
        destination: Option<String>,
        count: u64,
    ) {
        let id = format!("{counter} {}", destination.as_deref().unwrap_or_default());
        let refused = destination.as_deref().unwrap_or("too many destinations for all to be listed");
        let event = Event::new(EventKind::Refused, format!("its rules refused {refused}"));
        let event = Event { count: destination.is_some().then_some(count), subject: destination, ..event };
        self.add(owner, (EntryKind::Incident, &id), event.at, false, &event);
    }

    fn add(
        &self,
        owner: Owner<'_>,
        (kind, id): (EntryKind, &str),
        at: Timestamp,
        is_final: bool,
        entry: &impl Serialize,
    ) {
        let key = EntryKey { sandbox: owner.1.clone(), kind, id: id.into() };
        let json = serde_json::to_string(entry).expect("entries are plain data");
        lock(&self.queue).insert(key, RecordEntry { project: owner.0.clone(), at, is_final, json });
    }

    /// Writes entries for as long as this process lives.
    pub(crate) async fn run(&self, retired: CancellationToken) {
        let mut is_failing = false;
        loop {
            if retired.run_until_cancelled(sleep(WRITE_INTERVAL)).await.is_none() {
                sleep(if is_failing { WRITE_INTERVAL } else { RETIRED_INTERVAL }).await;
            }
            let written = self.write().await;
            if let (Err(error), false) = (&written, is_failing) {
                tracing::warn!("the latest entries of sandboxes' records wait for the catalog: {error}");
            }
            is_failing = written.is_err();
        }
    }

    /// Writes what is queued, and says whether it did. The catalog may fail, or be slow.
    pub(crate) async fn flush(self: &Arc<Self>) -> bool {
        let this = self.clone();
        let writing = async { tokio::spawn(async move { this.write().await }).await };
        let is_empty = lock(&self.queue).is_empty();
        is_empty || matches!(timeout(FLUSH_TIMEOUT, writing).await, Ok(Ok(Ok(()))))
    }

    /// Like [`Self::flush`], but the entries of other sandboxes are no reason to wait or to fail.
    pub(crate) async fn flush_for(self: &Arc<Self>, sandbox: &SandboxId) -> bool {
        let has_entries = lock(&self.queue).has_entries_of(sandbox);
        !has_entries || self.flush().await
    }

    /// Comes before a step after which another node may be the one that is asked for a record.
    pub(crate) async fn flush_for_peers(self: &Arc<Self>, sandbox: &SandboxId) {
        if self.catalog.is_shared() {
            self.flush_for(sandbox).await;
        }
    }

    /// An entry leaves the queue only once it is written. Those that come meanwhile wait for the next call.
    async fn write(&self) -> aenv_catalog::Result<()> {
        let _only_one = self.writing.lock().await;
        let queued = lock(&self.queue).entries();
        for batch in queued.chunks(BATCH) {
            self.catalog.add_record_entries(batch).await?;
            lock(&self.queue).remove(batch);
            for (key, _) in batch {
                if fastrand::u32(..TRIM_ODDS) == 0 {
                    // One more is kept, which tells a reader that some are missing.
                    self.catalog.trim_record(key, MAX_ENTRIES + 1).await?;
                }
            }
        }
        if !queued.is_empty() {
            lock(&self.queue).shorten_file();
        }
        Ok(())
    }
}
