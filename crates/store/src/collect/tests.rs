use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use aenv_sync::lock;
use aenv_types::GcRoot;
use bytes::Bytes;

use super::*;
use crate::bucket::{Bucket, Content, Listing, Piece};
use crate::{Cache, Layers, Store, Uploader};

const GRACE: Duration = Duration::from_secs(3600);

type Interruption = Box<dyn FnOnce() + Send>;

/// A real bucket, in which other servers' work happens just before the first read of `key`.
struct Interrupted {
    bucket: Arc<dyn Bucket>,
    key: String,
    work: Mutex<Option<Interruption>>,
}

impl Bucket for Interrupted {
    fn get(&self, key: &str) -> io::Result<Bytes> {
        lock(&self.work).take_if(|_| key == self.key).into_iter().for_each(|work| work());
        self.bucket.get(key)
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Piece> {
        self.bucket.read(key, range)
    }

    fn put(&self, key: &str, content: Content<'_>) -> io::Result<()> {
        self.bucket.put(key, content)
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        self.bucket.delete(key)
    }

    /// As it is when asked for: a listing need not show what is added later.
    fn list(&self, shelf: &str) -> Listing<'_> {
        Box::new(self.bucket.list(shelf).collect::<Vec<_>>().into_iter())
    }

    fn local(&self) -> Option<&PathBuf> {
        self.bucket.local()
    }
}

fn interrupted(store: &Store, key: String, work: impl FnOnce(Store) + Send + 'static) -> Store {
    let other = store.clone();
    let work: Interruption = Box::new(|| work(other));
    store.wrapped(|bucket| Interrupted { bucket, key, work: Some(work).into() })
}

fn file(store: &Store, shelf: Shelf, id: &Id) -> PathBuf {
    store.bucket().local().unwrap().join(shelf.key(id))
}

fn put_old(store: &Store, shelf: Shelf, id: &Id, document: &impl Serialize) {
    store.bucket().put_document(shelf, id, document).unwrap();
    std::fs::File::open(file(store, shelf, id)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

/// A store with one root, its manifest and that one's layer, all older than the grace period.
fn old_store(home: &tempfile::TempDir) -> (Store, [Id; 3]) {
    let store = Store::in_directory(home.path());
    let [root, manifest, layer] = [(); 3].map(|()| Id::random());
    put_old(&store, Shelf::Layers, &layer, &());
    put_old(
        &store,
        Shelf::Manifests,
        &manifest,
        &Snapshot { disk: vec![layer.clone().into()], ..Snapshot::default() },
    );
    put_old(
        &store,
        Shelf::Roots,
        &root,
        &GcRoot { manifests: vec![manifest.clone().into()], holder: Holder::BaseSnapshot },
    );
    (store, [root, manifest, layer])
}

#[test]
fn a_root_is_followed_when_it_moves_on_and_another_collection_takes_what_it_left() {
    let home = tempfile::tempdir().unwrap();
    let (store, [root, manifest, layer]) = old_store(&home);
    let left = manifest.clone();
    let overtaken = interrupted(&store, Shelf::Manifests.key(&manifest), move |other| {
        // Old, so that nothing but its root can keep it.
        let next = aenv_types::ManifestId::random();
        put_old(&other, Shelf::Manifests, &next, &other.manifest(&left.clone().into()).unwrap());
        other
            .bucket()
            .put_document(
                Shelf::Roots,
                &root,
                &GcRoot { manifests: vec![next], holder: Holder::BaseSnapshot },
            )
            .unwrap();
        other.collect(GRACE, std::iter::empty()).unwrap();
    });
    let Collected { kept, deleted, .. } = overtaken.collect(GRACE, std::iter::empty()).unwrap();
    assert!(
        !file(&store, Shelf::Manifests, &manifest).exists() && file(&store, Shelf::Layers, &layer).exists()
    );
    assert_eq!((kept, deleted), (3, 0));
}

#[test]
fn a_root_that_ends_after_it_was_listed_gets_its_grace() {
    let home = tempfile::tempdir().unwrap();
    let (store, [root, ..]) = old_store(&home);
    let overtaken = interrupted(&store, Shelf::Roots.key(&root), move |other| {
        other
            .bucket()
            .put_document(Shelf::Roots, &root, &other.root(&root).unwrap().unwrap().ended())
            .unwrap();
    });
    assert_eq!(overtaken.collect(GRACE, std::iter::empty()).unwrap().deleted, 0);
    assert_eq!(store.collect(Duration::ZERO, std::iter::empty()).unwrap().deleted, 3);
}

/// A real bucket that dates objects as AWS dates one that went up in parts: from the start of its upload, which here
/// took longer than the grace period. Another server collects before every write.
struct Slow(Store);

impl Bucket for Slow {
    fn get(&self, key: &str) -> io::Result<Bytes> {
        self.0.bucket().get(key)
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Piece> {
        self.0.bucket().read(key, range)
    }

    fn put(&self, key: &str, content: Content<'_>) -> io::Result<()> {
        self.0.collect(GRACE, std::iter::empty())?;
        self.0.bucket().put(key, content)?;
        std::fs::File::open(self.local().unwrap().join(key))?.set_modified(SystemTime::now() - 2 * GRACE)
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        self.0.bucket().delete(key)
    }

    fn list(&self, shelf: &str) -> Listing<'_> {
        self.0.bucket().list(shelf)
    }

    fn local(&self) -> Option<&PathBuf> {
        self.0.bucket().local()
    }
}

#[test]
fn nothing_is_deleted_whose_root_is_still_to_land_however_long_its_upload_takes() {
    let home = tempfile::tempdir().unwrap();
    let (other, [parent, _, inherited]) = old_store(&home);
    let own = Id::random();
    other.put_with(Shelf::Layers, &own, |file| io::Write::write_all(file, &[1; 4096])).unwrap();
    let disk = vec![inherited.clone().into(), own.clone().into()];
    let manifest = other.put_manifest(&Snapshot { disk, ..Snapshot::default() }).unwrap();
    let root = GcRoot { manifests: vec![manifest.clone()], holder: Holder::Template(().into()) };
    other.put_root(&Id::random(), &root).unwrap();
    // Its parent was deleted, and the parent's grace period ends once the upload has begun.
    let collector = interrupted(&other, Shelf::Holds.key(&other.staging().id), move |other| {
        let holder = Holder::Ended { at: SystemTime::UNIX_EPOCH };
        other
            .bucket()
            .put_document(Shelf::Roots, &parent, &GcRoot { holder, ..other.root(&parent).unwrap().unwrap() })
            .unwrap();
    });
    let store = other.wrapped(|_| Slow(collector));
    let layers = Layers::new(store, Cache::temporary(home.path()).unwrap(), Duration::ZERO, None);

    assert!(Uploader::new(layers).upload_some().unwrap());
    assert_eq!(other.ids(Shelf::Holds).count(), 0, "the hold ends with the upload");
    assert_eq!(other.collect(GRACE, std::iter::empty()).unwrap().kept, 4);
    assert!(file(&other, Shelf::Manifests, &manifest).exists());
    assert!([own, inherited].iter().all(|layer| file(&other, Shelf::Layers, layer).exists()));
}

#[test]
fn the_hold_of_a_dead_server_lapses() {
    let home = tempfile::tempdir().unwrap();
    let (store, _) = old_store(&home);
    let [holder, layer] = [(); 2].map(|()| Id::random());
    put_old(&store, Shelf::Layers, &layer, &());
    store.hold(&holder, [layer.clone()].into()).unwrap();
    assert_eq!(store.collect(Duration::ZERO, std::iter::empty()).unwrap().deleted, 0);
    put_old(&store, Shelf::Holds, &holder, &Hold { objects: [layer].into(), until: SystemTime::UNIX_EPOCH });
    assert_eq!(store.collect(GRACE, std::iter::empty()).unwrap().deleted, 2);
}

#[test]
fn a_base_snapshot_that_nobody_renews_goes_but_a_clusters_mark_stays() {
    let home = tempfile::tempdir().unwrap();
    // Its root is as the first release wrote it, with no time.
    let (store, [base, ..]) = old_store(&home);
    let mark = Id::random();
    store.mark(&mark).unwrap();
    assert_eq!(store.collect(Duration::ZERO, std::iter::empty()).unwrap().deleted, 0);
    let dated = store.base_snapshot_root(&base).unwrap().unwrap();
    assert!(dated.until.unwrap() > SystemTime::now() + BaseSnapshotRoot::TIME_TO_UPGRADE - GRACE);
    assert_eq!(store.base_snapshot_root(&mark).unwrap().unwrap().until, None);

    store
        .bucket()
        .put_document(Shelf::Roots, &base, &BaseSnapshotRoot { until: Some(SystemTime::UNIX_EPOCH), ..dated })
        .unwrap();
    assert_eq!(store.collect(GRACE, std::iter::empty()).unwrap().deleted, 3);
}

#[test]
fn a_false_positive_never_hides_a_held_manifests_layers() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::in_directory(home.path());
    let manifests = [(); 64].map(|()| ManifestId::random());
    for manifest in &manifests {
        let layer = aenv_types::LayerId::random();
        put_old(&store, Shelf::Layers, &layer, &());
        put_old(&store, Shelf::Manifests, manifest, &Snapshot { disk: vec![layer], ..Snapshot::default() });
    }
    // A filter this small has many false positives, but too few to keep every layer by chance.
    for _ in 0..10 {
        let held = manifests.iter().cloned().map(Ok);
        assert_eq!(collect(store.bucket(), 640, GRACE, held).unwrap().deleted, 0);
    }
}
