//! Lets deletions pass the uploads that a full store cannot take, since only deletions can make room there.
//!
//! Roots normally go up in order, so that a hold ends only after what was made from it holds for itself. Here a root of
//! the backlog's own stands in for the roots that stay behind.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io;
use std::time::{Duration, SystemTime};

use aenv_types::{GcRoot, Holder, Id, Snapshot};

use crate::references::needs;
use crate::staging::holder_of;
use crate::{Conversion, Layers, Shelf, Store, document, found};

/// How long the backlog's root holds if this host dies.
const HOLD_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

type Objects = HashSet<(Shelf, Id)>;

/// One holder's staged roots.
#[derive(Default)]
struct Queued {
    entries: Vec<String>,
    latest: Option<GcRoot>,
    /// The manifests of all of them, and what the staged ones among those name.
    needs: Objects,
}

/// Sends the roots that have ended, and drops what was staged for them alone. Only the uploader may call it.
pub(crate) fn send_deletions_first(store: &Store, layers: &Layers) -> io::Result<()> {
    let own =
        Id::derived(&[b"backlog", store.staging.directory.canonicalize()?.as_os_str().as_encoded_bytes()]);
    let mut queue = read_queue(store)?;
    let earlier_hold = queue.remove(&own);
    let (mut ended, live): (Vec<_>, Vec<_>) =
        queue.into_iter().partition(|(_, queued)| queued.latest.as_ref().is_some_and(GcRoot::has_ended));
    let mut kept: Objects = live.into_iter().flat_map(|(_, queued)| queued.needs).collect();

    // A VM that still has a layer open may be about to name it in a root of its own.
    let is_in_use = |object @ (shelf, id): &(Shelf, Id)| {
        *shelf == Shelf::Layers && !kept.contains(object) && is_staged(store, object) && layers.is_open(id)
    };
    let postponed: Vec<_> = ended.extract_if(.., |(_, queued)| queued.needs.iter().any(is_in_use)).collect();
    kept.extend(postponed.into_iter().flat_map(|(_, queued)| queued.needs));

    if kept.is_empty() {
        ended.extend(earlier_hold.map(|queued| (own, queued)));
    } else if !ended.is_empty() {
        hold(store, &own, &kept)?;
    }
    for (holder, Queued { entries, latest, needs }) in ended {
        store.replace(Shelf::Roots, &holder, &latest)?;
        entries.iter().try_for_each(|entry| fs::remove_file(store.staging.path(Shelf::Roots, entry)))?;
        unstage(store, needs.difference(&kept).collect())?;
    }
    Ok(())
}

fn read_queue(store: &Store) -> io::Result<BTreeMap<Id, Queued>> {
    let mut queue = BTreeMap::<_, Queued>::new();
    for entry in store.staging.names(Shelf::Roots)? {
        let (Some(holder), Some(bytes)) = (holder_of(&entry), store.staged(Shelf::Roots, &entry)?) else {
            continue;
        };
        let (queued, root) = (queue.entry(holder).or_default(), document::decode::<GcRoot>(&bytes)?);
        for id in &root.manifests {
            if let Some(bytes) = store.staged(Shelf::Manifests, id.as_str())? {
                queued.needs.extend(needs(&document::decode::<Snapshot>(&bytes)?));
            }
            queued.needs.insert((Shelf::Manifests, id.clone()));
        }
        queued.entries.push(entry);
        queued.latest = Some(root);
    }
    Ok(queue)
}

/// Keeps those of `objects` that are in the bucket from collection, until all that is staged now has gone up.
fn hold(store: &Store, holder: &Id, objects: &Objects) -> io::Result<()> {
    let stored = |wanted| {
        let on_shelf = objects.iter().filter(move |object| object.0 == wanted && !is_staged(store, object));
        on_shelf.map(|(_, id)| id.clone())
    };
    let (list, until) = (Id::random(), SystemTime::now() + HOLD_LIFETIME);
    let disk = stored(Shelf::Layers).chain(stored(Shelf::States)).collect();
    store.replace(Shelf::Manifests, &list, &Snapshot { disk, ..Snapshot::default() })?;
    let manifests = stored(Shelf::Manifests).chain([list]).collect();
    let root = GcRoot { manifests, holder: Holder::Build { until } };
    store.replace(Shelf::Roots, holder, &root)?;
    store.put_root(holder, &root.ended())
}

fn unstage(store: &Store, objects: HashSet<&(Shelf, Id)>) -> io::Result<()> {
    // First the records that would lead another import to those layers.
    for id in store.staging.names(Shelf::Conversions)?.into_iter().filter_map(|name| Id::try_from(name).ok())
    {
        let Some(bytes) = store.staged(Shelf::Conversions, id.as_str())? else { continue };
        if objects.contains(&(Shelf::Layers, document::decode::<Conversion>(&bytes)?.layer(&id))) {
            store.unstage(Shelf::Conversions, &id)?;
        }
    }
    objects.into_iter().try_for_each(|(shelf, id)| found(store.unstage(*shelf, id)).map(drop))
}

fn is_staged(store: &Store, (shelf, id): &(Shelf, Id)) -> bool {
    store.staging.path(*shelf, id.as_str()).exists()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::Cache;

    #[test]
    fn a_deletion_frees_only_what_no_waiting_root_needs() {
        let home = tempfile::tempdir().unwrap();
        let store =
            Store::open(&home.path().join("store").to_string_lossy(), &home.path().join("staging")).unwrap();
        let layers = Layers::new(store.clone(), Cache::temporary(home.path()).unwrap(), Duration::ZERO);
        let [shared, unshared, waiting, abandoned, template, manifest] = [(); 6].map(|()| Id::random());
        let snapshot = |disk: [&Id; 2]| Snapshot { disk: disk.map(Id::clone).into(), ..Snapshot::default() };
        let root = |manifest| GcRoot { manifests: vec![manifest], holder: Holder::Template(().into()) };

        // A template is in the bucket. Two snapshots of it wait, and then it and one of them are deleted.
        [&shared, &unshared]
            .iter()
            .for_each(|id| store.replace(Shelf::Layers, id, &Snapshot::default()).unwrap());
        store.replace(Shelf::Manifests, &manifest, &snapshot([&shared, &unshared])).unwrap();
        store.replace(Shelf::Roots, &template, &root(manifest.clone())).unwrap();
        let [_, deleted] = [&waiting, &abandoned].map(|layer| {
            store.put_with(Shelf::Layers, layer, |file| file.write_all(b"layer")).unwrap();
            let root = root(store.put_manifest(&snapshot([&shared, layer])).unwrap());
            store.put_root(layer, &root).map(|()| root).unwrap()
        });
        store.put_root(&abandoned, &deleted.ended()).unwrap();
        store.put_root(&template, &root(manifest).ended()).unwrap();

        send_deletions_first(&store, &layers).unwrap();
        store.collect(Duration::ZERO, std::iter::empty()).unwrap();
        let is_stored = |id| store.bucket.get(&Shelf::Layers.key(id)).is_ok();
        assert_eq!([&shared, &unshared].map(is_stored), [true, false]);
        assert_eq!([waiting, abandoned].map(|id| is_staged(&store, &(Shelf::Layers, id))), [true, false]);
    }
}
