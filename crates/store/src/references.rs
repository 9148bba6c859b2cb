//! Which stored objects a manifest refers to.

use aenv_types::{Id, Snapshot};

use crate::Shelf;

/// The layers and the state that a manifest needs from the store.
pub(crate) fn needs(snapshot: &Snapshot) -> Vec<(Shelf, Id)> {
    let on_drive =
        snapshot.image.layers.iter().chain(snapshot.memory.iter().flat_map(|memory| &memory.modules));
    let own = on_drive.filter(|layer| layer.registry_image.is_none()).map(|layer| &layer.id);
    let earlier = snapshot.memory.iter().flat_map(|memory| &memory.disk_before_start).flatten();
    let disk = snapshot.disk.iter().chain(earlier.filter(|layer| !snapshot.disk.contains(layer)));
    let layers = own.chain(disk).chain(snapshot.memory.iter().flat_map(|memory| &memory.layers));
    let state = snapshot.memory.iter().map(|memory| (Shelf::States, memory.state.clone()));
    layers.map(|id| (Shelf::Layers, Id::clone(id))).chain(state).collect()
}

/// All that a collection keeps for a manifest: what it [`needs`], and its registry-backed layers' traces and logins.
pub(crate) fn references(snapshot: &Snapshot) -> Vec<Id> {
    let mut ids: Vec<_> = needs(snapshot).into_iter().map(|(_, id)| id).collect();
    for registry_image in snapshot.image.layers.iter().flat_map(|layer| &layer.registry_image) {
        ids.extend(registry_image.blobs.iter().map(|blob| Id::from(registry_image.id_of(blob))));
        ids.push(registry_image.login_name());
    }
    ids
}
