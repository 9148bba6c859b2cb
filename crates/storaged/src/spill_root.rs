//! The GC root that protects one VM's spilled layers: see [`crate::spill`].

use std::io;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use aenv_store::Store;
use aenv_types::{GcRoot, Holder, Id, LayerId, ManifestId, Snapshot};

use crate::lock;

/// How long the root stays valid after its host has died or has been cut off from the store.
const ROOT_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

pub(crate) struct SpillRoot {
    store: Store,
    /// The root's holder and manifests, from the first spill until the root is ended.
    state: Mutex<Option<(Id, Vec<ManifestId>)>>,
}

impl SpillRoot {
    /// `holder` is set if a previous daemon has spilled for this VM.
    pub(crate) fn new(store: Store, holder: Option<Id>) -> Self {
        Self { store, state: holder.map(|holder| (holder, Vec::new())).into() }
    }

    /// Chooses the root's holder, unless there is one. The choice takes effect only after `record` has stored it.
    pub(crate) fn begin(&self, record: impl FnOnce(Id) -> io::Result<()>) -> io::Result<()> {
        let mut state = lock(&self.state);
        if state.is_none() {
            let holder = Id::random();
            record(holder.clone())?;
            *state = Some((holder, Vec::new()));
        }
        Ok(())
    }

    /// Points the root at the layers `disk`. Does nothing before [`Self::begin`] or after [`Self::end`].
    pub(crate) fn hold(&self, disk: Vec<LayerId>) -> io::Result<()> {
        let Some((holder, manifests)) = &mut *lock(&self.state) else { return Ok(()) };
        let manifest = self.store.put_manifest(&Snapshot { disk, ..Snapshot::default() })?;
        let until = SystemTime::now() + ROOT_LIFETIME;
        let root = GcRoot { manifests: vec![manifest], holder: Holder::RunningSandbox { until } };
        self.store.put_root(holder, &root)?;
        *manifests = root.manifests;
        Ok(())
    }

    pub(crate) fn end(&self) {
        let Some((holder, manifests)) = lock(&self.state).take() else { return };
        let root = GcRoot { manifests, holder: Holder::Ended { at: SystemTime::now() } };
        if let Err(error) = self.store.put_root(&holder, &root) {
            tracing::warn!("a sandbox's uploaded writes stay in the store for a week: {error}");
        }
    }
}
