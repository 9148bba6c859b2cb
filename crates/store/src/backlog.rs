//! Sends deletions without the uploads that the store will not take, as when it is full. Only deletions can make room.
//!
//! A deletion may overtake the roots of what was made from the deleted snapshot. The uploader's hold protects what
//! those need.

use std::collections::{BTreeMap, HashSet};
use std::io;

use aenv_types::{GcRoot, Id, Snapshot};

use crate::bucket::Bucket;
use crate::references::needs;
use crate::staging::{Staging, holder_of};
use crate::{Conversion, Layers, Shelf, found};

type Objects = HashSet<(Shelf, Id)>;

/// One holder's staged GC roots.
#[derive(Default)]
struct Queued {
    entries: Vec<String>,
    latest: Option<GcRoot>,
    /// The manifests of all of these roots, and the objects that the staged ones among those manifests name.
    needs: Objects,
}

/// The staged GC roots that have ended and may be sent now.
pub(crate) struct Deletions {
    ended: BTreeMap<Id, Queued>,
    /// What the other staged roots need.
    kept: Objects,
}

impl Deletions {
    pub(crate) fn find(staging: &Staging, layers: &Layers) -> io::Result<Self> {
        let mut ended = read_queue(staging)?;
        let live = ended.extract_if(.., |_, queued| !queued.latest.as_ref().is_some_and(GcRoot::has_ended));
        let mut kept: Objects = live.flat_map(|(_, queued)| queued.needs).collect();

        // A VM that still has a layer open may be about to name it in a root of its own, so that deletion waits.
        let is_in_use = |object @ (shelf, id): &(Shelf, Id)| {
            *shelf == Shelf::Layers
                && !kept.contains(object)
                && staging.contains(*shelf, id.as_str())
                && layers.is_open(id)
        };
        let postponed: Vec<_> =
            ended.extract_if(.., |_, queued| queued.needs.iter().any(is_in_use)).collect();
        kept.extend(postponed.into_iter().flat_map(|(_, queued)| queued.needs));
        Ok(Self { ended, kept })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ended.is_empty()
    }

    pub(crate) fn includes(&self, entry: &str) -> bool {
        holder_of(entry).is_some_and(|holder| self.ended.contains_key(&holder))
    }

    /// Sends the ended roots, and drops what was staged for them alone.
    pub(crate) fn send(self, staging: &Staging, bucket: &dyn Bucket) -> io::Result<()> {
        for (holder, Queued { entries, latest, needs }) in self.ended {
            bucket.put_document(Shelf::Roots, &holder, &latest)?;
            entries.iter().try_for_each(|entry| staging.remove(Shelf::Roots, entry))?;
            unstage(staging, needs.difference(&self.kept).collect())?;
        }
        Ok(())
    }
}

fn read_queue(staging: &Staging) -> io::Result<BTreeMap<Id, Queued>> {
    let mut queue = BTreeMap::<_, Queued>::new();
    for entry in staging.names(Shelf::Roots)? {
        let Some(holder) = holder_of(&entry) else { continue };
        let Some(root) = staging.document::<GcRoot>(Shelf::Roots, &entry)? else { continue };
        let queued = queue.entry(holder).or_default();
        for id in &root.manifests {
            let manifest = staging.document::<Snapshot>(Shelf::Manifests, id.as_str())?;
            queued.needs.extend(manifest.iter().flat_map(needs));
            queued.needs.insert((Shelf::Manifests, id.clone().into()));
        }
        queued.entries.push(entry);
        queued.latest = Some(root);
    }
    Ok(queue)
}

fn unstage(staging: &Staging, objects: HashSet<&(Shelf, Id)>) -> io::Result<()> {
    // The conversions go first, because they would lead another import to these layers.
    for id in staging.names(Shelf::Conversions)?.into_iter().flat_map(Id::try_from) {
        let conversion = staging.document::<Conversion>(Shelf::Conversions, id.as_str())?;
        if conversion.is_some_and(|it| objects.contains(&(Shelf::Layers, it.layer(&id).into()))) {
            staging.remove(Shelf::Conversions, id.as_str())?;
        }
    }
    objects.into_iter().try_for_each(|(shelf, id)| found(staging.remove(*shelf, id.as_str())).map(drop))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::Duration;

    use aenv_types::Holder;

    use super::*;
    use crate::{Cache, Store, Uploader};

    #[test]
    fn a_deletion_frees_only_what_no_waiting_root_needs() {
        let home = tempfile::tempdir().unwrap();
        let store = Store::in_directory(home.path());
        let layers = Layers::new(store.clone(), Cache::temporary(home.path()).unwrap(), Duration::ZERO, None);
        let uploader = Uploader::new(layers);
        let [shared, unshared, waiting, abandoned, template] = [(); 5].map(|()| Id::random());
        let manifest = aenv_types::ManifestId::random();
        let snapshot = |disk: [&Id; 2]| Snapshot {
            disk: disk.map(|id| id.clone().into()).into(),
            ..Snapshot::default()
        };
        let root = |manifest| GcRoot { manifests: vec![manifest], holder: Holder::Template(().into()) };
        let delete_and_collect = || {
            uploader.send_deletions_first().unwrap();
            store.collect(Duration::ZERO, std::iter::empty()).unwrap();
        };
        let is_stored = |id| store.bucket().size(Shelf::Layers, id).is_ok();
        let is_staged = |id: &Id| store.staging().contains(Shelf::Layers, id.as_str());

        // A template is in the bucket. Two snapshots of it wait, and then it and one of them are deleted.
        for id in [&shared, &unshared] {
            store.bucket().put_document(Shelf::Layers, id, &Snapshot::default()).unwrap();
        }
        store.bucket().put_document(Shelf::Manifests, &manifest, &snapshot([&shared, &unshared])).unwrap();
        store.bucket().put_document(Shelf::Roots, &template, &root(manifest.clone())).unwrap();
        let [remaining, deleted] = [&waiting, &abandoned].map(|layer| {
            store.put_with(Shelf::Layers, layer, |file| file.write_all(b"layer")).unwrap();
            let root = root(store.put_manifest(&snapshot([&shared, layer])).unwrap());
            store.put_root(layer, &root).map(|()| root).unwrap()
        });
        store.put_root(&abandoned, &deleted.ended()).unwrap();
        store.put_root(&template, &root(manifest).ended()).unwrap();

        delete_and_collect();
        assert_eq!([&shared, &unshared].map(is_stored), [true, false]);
        assert_eq!([&waiting, &abandoned].map(is_staged), [true, false]);

        // With the last snapshot deleted too, no hold is left to keep anything.
        store.put_root(&waiting, &remaining.ended()).unwrap();
        delete_and_collect();
        assert!(!is_stored(&shared) && !is_staged(&waiting));
        assert_eq!(store.ids(Shelf::Holds).count(), 0);
    }
}
