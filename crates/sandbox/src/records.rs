//! How a sandbox's task reaches what is stored: its record in the catalog, and its manifests.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aenv_catalog::{Catalog, Demand, History, LifecycleKind};
use aenv_store::Store;
use aenv_types::{ManifestId, NodeId, Reason, Sandbox, SandboxId, Snapshot, TemplateId, Termination};
use async_trait::async_trait;

use crate::command::Reservation;
use crate::error::{Error, Result, in_words};
use crate::loss::Salvage;
use crate::quota;
use crate::recorder::Recorder;
use crate::unrecorded::{Note, Unrecorded};

/// What a write does to the sandbox's GC root. The less it does, the fewer statements it takes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RootChange {
    /// The sandbox is new.
    New,
    None,
    /// The root that the store has names all of the new one's manifests, and does not lapse.
    NoNewManifest,
    Any,
}

/// A change that fails may have taken effect all the same. It fails with [`Error::Elsewhere`] if the sandbox is not
/// this node's.
#[async_trait]
pub(crate) trait RecordStore: Send + Sync {
    fn node(&self) -> &NodeId;
    async fn get(&self, id: &SandboxId) -> Result<Option<Sandbox>>;
    /// Makes the sandbox this node's, unless it is another's or has ended.
    async fn claim(&self, id: &SandboxId) -> Result<Sandbox>;
    async fn claim_if_unowned(&self, id: &SandboxId) -> Result<Option<Sandbox>>;
    /// Ends the GC root that a create may have left without a record.
    async fn undo_create(&self, id: &SandboxId) -> Result<()>;
    /// `event` is what the change is to the user of a sandbox that is not new, if anything.
    async fn write(&self, sandbox: &Sandbox, root: RootChange, event: Option<LifecycleKind>) -> Result<()>;
    /// Gives the sandbox to `target`, or to whichever node claims it.
    async fn release(&self, id: &SandboxId, target: Option<&NodeId>) -> Result<()>;
    async fn terminate(&self, sandbox: &Sandbox, termination: Termination) -> Result<()>;
    /// The answer for a sandbox that has no record.
    async fn missing(&self, id: &SandboxId) -> Error;
    /// See [`Unrecorded`].
    fn note(&self, id: &SandboxId) -> Option<Note>;
    fn set_note(&self, id: &SandboxId, note: Option<Note>) -> io::Result<()>;
    /// Waits for room to resume the sandbox under its project's quota.
    async fn reserve_resume(&self, sandbox: &Sandbox) -> Result<Reservation>;
    /// See [`Salvage::last_snapshot`].
    async fn last_snapshot(&self, sandbox: &Sandbox, verify: bool) -> Result<TemplateId>;
    async fn manifest(&self, id: &ManifestId) -> Result<Snapshot>;
    fn is_durable(&self, manifest: &ManifestId) -> bool;
    /// Why all uploads to the store fail at present, if they do.
    fn upload_error(&self) -> Option<String>;
    /// Only a fake keeps no record of commands and events.
    fn recorder(&self) -> Option<&Arc<Recorder>>;
    /// Waits until all of the sandbox is in the store. It gives up once uploads have failed for `timeout`.
    async fn flush(&self, id: &SandboxId, timeout: Duration) -> io::Result<()>;
}

pub(crate) struct Records {
    pub(crate) catalog: Catalog,
    store: Store,
    salvage: Salvage,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) unrecorded: Unrecorded,
    history: Arc<History>,
    /// How many sandboxes this server has seen end, in the order of `Reason::ALL`.
    terminations: [AtomicU64; Reason::ALL.len()],
}

impl Records {
    pub(crate) fn new(
        catalog: Catalog,
        store: Store,
        salvage: Salvage,
        recorder: Arc<Recorder>,
        unrecorded: Unrecorded,
        history: Arc<History>,
    ) -> Self {
        Self { catalog, store, salvage, recorder, unrecorded, history, terminations: Default::default() }
    }

    pub(crate) fn count_terminations(&self, reason: Reason) -> u64 {
        self.terminations[reason as usize].load(Relaxed)
    }
}

#[async_trait]
impl RecordStore for Records {
    fn node(&self) -> &NodeId {
        self.catalog.node()
    }

    async fn get(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        Ok(self.catalog.sandbox(id).await?)
    }

    async fn claim(&self, id: &SandboxId) -> Result<Sandbox> {
        self.catalog.claim_sandbox(id).await.map_err(about(id))
    }

    async fn claim_if_unowned(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        Ok(self.catalog.claim_if_unowned(id).await?)
    }

    async fn write(&self, sandbox: &Sandbox, root: RootChange, event: Option<LifecycleKind>) -> Result<()> {
        let Self { catalog, store, .. } = self;
        let update = catalog.update_sandbox(sandbox, event);
        let written = match root {
            RootChange::New => catalog.add_with_root(store, sandbox).await,
            RootChange::None => update.await.map(drop),
            // If this is lost, the old root serves until the sandbox's next write.
            RootChange::NoNewManifest => update.await.map(|id| drop(store.put_root(&id, &sandbox.root()))),
            RootChange::Any => catalog
                .of(&sandbox.project)
                .with_root((store, &*sandbox.id, sandbox.root()), update)
                .await
                .map(drop),
        };
        written.map_err(about(&sandbox.id))
    }

    async fn undo_create(&self, id: &SandboxId) -> Result<()> {
        Ok(self.catalog.end_unrecorded_root(&self.store, id).await?)
    }

    async fn release(&self, id: &SandboxId, target: Option<&NodeId>) -> Result<()> {
        self.recorder.flush_for_peers(id).await;
        Ok(self.catalog.release_sandbox(id, target).await?)
    }

    async fn terminate(&self, sandbox: &Sandbox, termination: Termination) -> Result<()> {
        self.recorder.flush_for_peers(&sandbox.id).await;
        let delete = self.catalog.end_sandbox(sandbox, termination.clone());
        let own = self.catalog.of(&sandbox.project);
        let root = (&self.store, &*sandbox.id, sandbox.root());
        own.without_root(root, delete).await.map_err(about(&sandbox.id))?;
        self.terminations[termination.reason as usize].fetch_add(1, Relaxed);
        self.history.add_ending(&sandbox.project, termination.reason);
        if let Some(detail) = termination.detail {
            tracing::warn!("sandbox {} has ended: {}: {detail}", sandbox.id, in_words(termination.reason));
        }
        Ok(())
    }

    async fn missing(&self, id: &SandboxId) -> Error {
        Error::missing(id, self.catalog.ended(id).await)
    }

    fn note(&self, id: &SandboxId) -> Option<Note> {
        self.unrecorded.get(id)
    }

    fn set_note(&self, id: &SandboxId, note: Option<Note>) -> io::Result<()> {
        self.unrecorded.set(id, note)
    }

    async fn reserve_resume(&self, Sandbox { id, project, settings, .. }: &Sandbox) -> Result<Reservation> {
        Ok(Box::new(quota::admit(&self.catalog.of(project), id, Demand::Resume(settings.shape)).await?))
    }

    async fn last_snapshot(&self, sandbox: &Sandbox, verify: bool) -> Result<TemplateId> {
        self.salvage.last_snapshot(sandbox, verify).await
    }

    async fn manifest(&self, id: &ManifestId) -> Result<Snapshot> {
        Ok(aenv_machine::read_manifest(&self.store, id).await?)
    }

    fn is_durable(&self, manifest: &ManifestId) -> bool {
        self.store.is_durable(manifest)
    }

    fn upload_error(&self) -> Option<String> {
        self.store.general_upload_error()
    }

    fn recorder(&self) -> Option<&Arc<Recorder>> {
        Some(&self.recorder)
    }

    async fn flush(&self, id: &SandboxId, timeout: Duration) -> io::Result<()> {
        self.catalog.flush_root(&self.store, id, timeout).await.map_err(io::Error::other)
    }
}

fn about(id: &SandboxId) -> impl FnOnce(aenv_catalog::Error) -> Error {
    |error| match error {
        aenv_catalog::Error::NotOwner => Error::Elsewhere(id.clone()),
        other => other.into(),
    }
}
