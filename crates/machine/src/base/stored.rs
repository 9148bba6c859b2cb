//! A base snapshot in the store. Its GC root lapses unless its node renews it, so those of a dead node go by themselves.

use std::io::{self, ErrorKind};
use std::time::{Duration, SystemTime};

use aenv_store::Store;
use aenv_sync::blocking;
use aenv_types::{BaseSnapshotRoot, GcRoot, Holder, Id, LayerId, ManifestId, Snapshot};
use anyhow::Result;

/// Making another base snapshot is quicker than waiting longer for the store.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const RENEWAL_INTERVAL: Duration = Duration::from_secs(24 * 3600);
const LIFETIME: Duration = RENEWAL_INTERVAL.saturating_mul(7);

#[derive(Clone)]
pub(super) struct BaseSnapshot {
    pub(super) root: Id,
    pub(super) manifest: ManifestId,
    pub(super) snapshot: Snapshot,
    /// When its GC root lapses.
    pub(super) until: SystemTime,
}

impl BaseSnapshot {
    /// A base snapshot that has ended, lapsed or been damaged counts as missing.
    pub(super) async fn look_up(store: &Store, root: &Id) -> io::Result<Option<Self>> {
        let (store, id) = (store.clone(), root.clone());
        let reading = blocking(move || {
            let Some(BaseSnapshotRoot { mut root, until }) = store.base_snapshot_root(&id)? else {
                return Ok(None);
            };
            // Release 0.1.0 wrote no time. Such a root is renewed at once.
            let holds =
                root.holder == Holder::BaseSnapshot && until.is_none_or(|until| until > SystemTime::now());
            let Some(manifest) = root.manifests.pop().filter(|_| holds) else { return Ok(None) };
            let snapshot = store.manifest(&manifest)?;
            let until = until.unwrap_or(SystemTime::UNIX_EPOCH);
            io::Result::Ok(Some(Self { root: id, manifest, snapshot, until }))
        });
        match tokio::time::timeout(LOOKUP_TIMEOUT, reading).await? {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => Ok(None),
            outcome => outcome,
        }
    }

    /// The layers that a VM reads when it starts from it.
    pub(super) fn layers(&self) -> impl Iterator<Item = &LayerId> {
        let memory = self.snapshot.memory.iter();
        let modules = memory.clone().flat_map(|memory| &memory.modules).map(|layer| &layer.id);
        self.snapshot.disk.iter().chain(memory.flat_map(|memory| &memory.layers)).chain(modules)
    }

    pub(super) fn is_due_for_renewal(&self) -> bool {
        self.until < SystemTime::now() + LIFETIME - RENEWAL_INTERVAL
    }

    /// Stages its GC root, with a full lifetime.
    pub(super) fn renew(self, store: &Store) -> Result<Self> {
        let until = SystemTime::now() + LIFETIME;
        let stored = BaseSnapshotRoot { root: self.as_root(), until: Some(until) };
        store.put_base_snapshot_root(&self.root, &stored)?;
        Ok(Self { until, ..self })
    }

    pub(super) fn end(self, store: &Store) -> io::Result<()> {
        store.put_root(&self.root, &self.as_root().ended())
    }

    fn as_root(&self) -> GcRoot {
        GcRoot { manifests: vec![self.manifest.clone()], holder: Holder::BaseSnapshot }
    }
}
