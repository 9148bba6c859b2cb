//! Makes room in staging by sealing running VMs' drafts and having them uploaded. The VMs do not notice.
//!
//! A spilled layer is one more in its disk's stack, which the next capture names. Until the VM is gone a root of the
//! volume server's own names the stack, which is what gets it uploaded and keeps it from collection.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use aenv_store::Store;
use aenv_types::{GcRoot, Holder, Id, Snapshot};

use crate::budget::POLL_INTERVAL;
use crate::exports::Exports;
use crate::lock;

/// How long a root holds after its host has died, or has lost its way to the store.
const ROOT_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(6 * 3600);
/// After a failure, which is most likely a full disk.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) fn keep_spilling(exports: &Exports, is_store_far: bool) -> ! {
    // At once, for the roots that a predecessor may have died before writing.
    let mut renewal = SystemTime::UNIX_EPOCH;
    loop {
        if exports.budget.review(is_store_far)
            && let Err(error) = spill_largest(exports)
        {
            tracing::warn!("cannot seal a sandbox's writes for upload: {error}");
            renewal = SystemTime::now() + RETRY_INTERVAL;
            std::thread::sleep(RETRY_INTERVAL);
        }
        if SystemTime::now() >= renewal {
            let failures = exports.all().iter().filter(|own| own.renew_spill_root().is_err()).count();
            renewal = SystemTime::now() + if failures == 0 { RENEWAL_INTERVAL } else { RETRY_INTERVAL };
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Spills at least half of what is in drafts, in as few layers as can be.
fn spill_largest(exports: &Exports) -> io::Result<()> {
    let mut drafts: Vec<_> =
        exports.all().into_iter().map(|own| (own.disk.volume.unsealed_bytes(), own)).collect();
    drafts.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    let mut wanted = drafts.iter().map(|(bytes, _)| bytes).sum::<u64>() / 2;
    for (bytes, attachment) in drafts {
        if exports.spill(&attachment)? {
            if bytes > wanted {
                break;
            }
            wanted -= bytes;
        }
    }
    Ok(())
}

/// The root that holds one VM's spilled layers.
pub(crate) struct SpillRoot {
    store: Store,
    /// Its holder and its manifests, from the first spill until it is ended.
    state: Mutex<Option<(Id, Vec<Id>)>>,
}

impl SpillRoot {
    /// With `holder`, a predecessor has spilled.
    pub(crate) fn new(store: Store, holder: Option<Id>) -> Self {
        Self { store, state: holder.map(|holder| (holder, Vec::new())).into() }
    }

    /// Chooses the holder, unless there is one. It counts only once `note` has it.
    pub(crate) fn begin(&self, note: impl FnOnce(Id) -> io::Result<()>) -> io::Result<()> {
        let mut state = lock(&self.state);
        if state.is_none() {
            let holder = Id::random();
            note(holder.clone())?;
            *state = Some((holder, Vec::new()));
        }
        Ok(())
    }

    /// Does nothing before [`Self::begin`] or after [`Self::end`].
    pub(crate) fn hold(&self, disk: Vec<Id>) -> io::Result<()> {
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
