//! The cache of steps' results. Each result is a GC root that expires, so servers that share a store share their
//! cache, and garbage collection does the evicting.

use std::io::{self, ErrorKind};
use std::time::{Duration, SystemTime};

use aenv_store::Store;
use aenv_sync::blocking;
use aenv_types::{GcRoot, Holder, Id, ManifestId, Snapshot};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// How long a result stays after its last use, give or take a day.
pub(crate) const LIFETIME: Duration = DAY.saturating_mul(7);
/// How long to keep what only the running build needs. This is longer than any step.
const HOLD_TIME: Duration = DAY;

pub(crate) struct Cache(pub(crate) Store);

impl Cache {
    /// Looks up a result, and renews it.
    pub(crate) async fn find(&self, key: &Id) -> io::Result<Option<Snapshot>> {
        self.read(key, LIFETIME - DAY).await
    }

    /// Looks up a result by the `receipt` that was given to [`Self::keep`].
    pub(crate) async fn find_receipt(&self, key: &Id) -> io::Result<Option<Snapshot>> {
        self.read(key, Duration::ZERO).await
    }

    async fn read(&self, key: &Id, renew_below: Duration) -> io::Result<Option<Snapshot>> {
        let (store, key) = (self.0.clone(), key.clone());
        blocking(move || {
            let Some(GcRoot { manifests, holder: Holder::Build { until } }) = store.root(&key)? else {
                return Ok(None);
            };
            let (Some(manifest), Ok(left)) = (manifests.first(), until.duration_since(SystemTime::now()))
            else {
                return Ok(None);
            };
            let result = match store.manifest(manifest) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                result => result?,
            };
            if left < renew_below {
                store.put_root(&key, &root(manifests, LIFETIME))?;
            }
            Ok(Some(result))
        })
        .await
    }

    /// Stores a result. That of a forced step is also stored under `receipt`, a key that only its own build knows,
    /// so that the build does not repeat the step when it is resumed.
    pub(crate) fn keep(&self, key: &Id, receipt: Option<&Id>, result: &Snapshot) -> io::Result<()> {
        let manifests = vec![self.0.put_manifest(result)?];
        if let Some(receipt) = receipt {
            self.0.put_root(receipt, &root(manifests.clone(), HOLD_TIME))?;
        }
        self.0.put_root(key, &root(manifests, LIFETIME))
    }

    /// Protects a step's inputs from collection. An input may be an image that no template names, or a template
    /// that is deleted while the step runs.
    pub(crate) fn hold<'a>(&self, inputs: impl Iterator<Item = &'a Snapshot>) -> io::Result<Held<'_>> {
        let manifests = inputs.map(|input| self.0.put_manifest(input)).collect::<io::Result<_>>()?;
        let held = Held { store: &self.0, id: Id::random(), root: root(manifests, HOLD_TIME) };
        self.0.put_root(&held.id, &held.root).map(|()| held)
    }
}

/// Keeps a step's inputs in the store until it is dropped.
pub(crate) struct Held<'a> {
    store: &'a Store,
    id: Id,
    root: GcRoot,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        // If this fails, the root lapses.
        let _ = self.store.put_root(&self.id, &self.root.clone().ended());
    }
}

fn root(manifests: Vec<ManifestId>, time: Duration) -> GcRoot {
    GcRoot { manifests, holder: Holder::Build { until: SystemTime::now() + time } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn use_renews_a_result_and_a_lapsed_one_is_not_trusted() {
        let directory = tempfile::tempdir().unwrap();
        let location = directory.path().join("store").display().to_string();
        let store = Store::open(&location, &directory.path().join("staging")).unwrap();
        let (cache, key, result) = (Cache(store.clone()), Id::random(), Snapshot::default());
        let manifests = vec![store.put_manifest(&result).unwrap()];

        store.put_root(&key, &root(manifests.clone(), DAY)).unwrap();
        assert_eq!(cache.find(&key).await.unwrap(), Some(result));
        let holder = store.root(&key).unwrap().unwrap().holder;
        assert!(matches!(holder, Holder::Build { until } if until > SystemTime::now() + 6 * DAY));

        store
            .put_root(&key, &GcRoot { manifests, holder: Holder::Build { until: SystemTime::UNIX_EPOCH } })
            .unwrap();
        assert_eq!(cache.find(&key).await.unwrap(), None);
    }
}
