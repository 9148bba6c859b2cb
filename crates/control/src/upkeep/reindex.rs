//! Adopting the records of servers that are gone.
//!
//! Silence does not prove that a server is dead: it may be stopped or cut off. So an adopted record gets a new root, and
//! its old root is left as it is. Either catalog can then change or delete its record without harm to the other. The old
//! roots end only when the operator says that their server is lost for good.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aenv_catalog::Catalog;
use aenv_store::adoption::{self, Answer};
use aenv_store::{Shelf, Store};
use aenv_types::{GcRoot, Holder, Id, NodeId, Sandbox, Template};
use aenv_volume::Volumes;
use serde::Serialize;
use tokio::sync::mpsc;

use super::roll_call::{self, Roll, ask};
use crate::Result;

/// A large batch shares the catalog's rewritten pages among its rows.
const MAX_BATCH: usize = 10_000;
/// How many templates a sandbox counts for in a batch. Its record includes its environment, which can be large.
const SANDBOX_WEIGHT: usize = 50;
const MAX_READ_AHEAD: usize = 500;

#[derive(Default, Serialize)]
pub struct Reindexed {
    pub templates: u64,
    pub sandboxes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volumes: Option<u64>,
    /// Roots that could not be read. `check` names them.
    pub damaged: u64,
}

#[derive(Serialize)]
pub struct Forgotten {
    /// Templates, snapshots, paused sandboxes and volumes whose data is no longer kept for the server that they came from.
    pub released: u64,
}

enum Record {
    Template(Box<Template>),
    Sandbox(Box<Sandbox>),
}

impl Record {
    /// Returns `None` for the root of something that cannot be restored, such as a running sandbox.
    fn of(root: GcRoot) -> io::Result<Option<Self>> {
        let record = match root.holder {
            Holder::Template(record) => Template::from_root(record).map(Box::new).map(Self::Template),
            Holder::PausedSandbox(record) => serde_json::from_value(record).map(Self::Sandbox),
            _ => return Ok(None),
        };
        record.map(Some).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }

    fn id(&self) -> &Id {
        match self {
            Self::Template(template) => &template.id,
            Self::Sandbox(sandbox) => &sandbox.id,
        }
    }

    fn root(&self) -> GcRoot {
        match self {
            Self::Template(template) => template.root(),
            Self::Sandbox(sandbox) => sandbox.root(),
        }
    }
}

pub(crate) async fn reindex(catalog: &Catalog, store: &Store, volumes: &Volumes) -> Result<Reindexed> {
    // The listing comes first, because the roll call says nothing of roots that are written after it.
    let mut roots = ask(store, unadopted_roots).await?;
    let own = catalog.root_ids().await?;
    roots.retain(|id| !own.contains(id));
    drop(own);
    let (mut roots, has_records) =
        ask(store, move |store| has_records(store, &roots).map(|found| (roots, found))).await?;
    let mut lost = volumes.of_others().await?;
    if !has_records && lost.is_empty() {
        return Ok(Reindexed::default());
    }
    let Roll { present, absent } = roll_call::call(store).await?;
    roots.retain(|id| !present.contains(id));
    lost.retain(|volume| !present.contains(&*volume.id));
    let restored = if lost.is_empty() { None } else { Some(volumes.restore(lost).await?) };

    let (sender, receiver) = mpsc::channel(MAX_READ_AHEAD);
    let reading = ask(store, move |store| {
        store.each_root(roots.into_iter().map(Ok), |id, root| {
            match root.and_then(|root| root.and_then(Record::of).transpose()) {
                Some(record) => sender.blocking_send((id, record)).map_err(io::Error::other),
                None => Ok(()),
            }
        })
    });
    let (counts, ()) = tokio::try_join!(adopt_all(catalog, store, volumes, receiver), reading)?;
    // From now on, an answer of one of these servers shows that it has come back.
    ask(store, move |store| {
        absent.iter().try_for_each(|(server, last)| adoption::delete_answer(store, server, &last.call))
    })
    .await?;
    Ok(Reindexed { volumes: restored, ..counts })
}

pub(crate) async fn forget(catalog: &Catalog, store: &Store, volumes: &Volumes) -> Result<Forgotten> {
    let adoptions = ask(store, adoption::all).await?;
    let originals = volumes.originals().await?;
    if adoptions.is_empty() && originals.is_empty() {
        return Ok(Forgotten { released: 0 });
    }
    let Roll { present: mut used, absent } = roll_call::call(store).await?;
    used.extend(roots_in(absent));
    used.extend(catalog.root_ids().await?);
    let mut released = 0;
    for (id, mut adoption) in adoptions {
        adoption.roots.retain(|root| !used.contains(root));
        released += adoption.roots.len() as u64;
        ask(store, move |store| adoption::end(store, &id, &adoption.roots)).await?;
    }
    for original in &originals {
        if !used.contains(&**original) {
            volumes.forget(original).await?;
            released += 1;
        }
    }
    Ok(Forgotten { released })
}

/// A root is adopted only once, or a record that its adopter has deleted would return. One whose server has come back
/// since is that server's again.
fn unadopted_roots(store: &Store) -> io::Result<Vec<Id>> {
    let mut adopted: HashSet<_> = adoption::all(store)?.into_iter().flat_map(|(_, it)| it.roots).collect();
    roots_in(adoption::answers(store)?).for_each(|root| _ = adopted.remove(&root));
    store.ids(Shelf::Roots).filter(|id| !id.as_ref().is_ok_and(|id| adopted.contains(id))).collect()
}

fn roots_in(answers: Vec<(NodeId, Answer)>) -> impl Iterator<Item = Id> {
    answers.into_iter().flat_map(|(_, answer)| answer.roots).flatten()
}

/// Whether any of `roots` may hold a record. If none does, there is no need to wait for other servers.
fn has_records(store: &Store, roots: &[Id]) -> io::Result<bool> {
    let found = AtomicBool::new(false);
    store.each_root(roots.iter().take_while(|_| !found.load(Relaxed)).cloned().map(Ok), |_, root| {
        let may_hold_one = root.is_some_and(|root| root.ok().is_none_or(|root| root.record().is_some()));
        found.fetch_or(may_hold_one, Relaxed);
        Ok(())
    })?;
    Ok(found.into_inner())
}

/// `records` come with the IDs of their roots.
async fn adopt_all(
    catalog: &Catalog,
    store: &Store,
    volumes: &Volumes,
    mut records: mpsc::Receiver<(Id, io::Result<Record>)>,
) -> Result<Reindexed> {
    let mut counts = Reindexed::default();
    let mut batch = HashMap::new();
    let mut weight = 0;
    while let Some((root, record)) = records.recv().await {
        match record {
            Ok(mut record) => {
                if let Record::Sandbox(sandbox) = &mut record {
                    for mount in &mut sandbox.settings.volumes {
                        mount.volume = volumes.copy_of(&mount.volume).await?.unwrap_or(mount.volume.clone());
                    }
                }
                weight += if matches!(record, Record::Sandbox(_)) { SANDBOX_WEIGHT } else { 1 };
                batch.insert(record.id().clone(), (root, record));
            }
            Err(error) if error.kind() == ErrorKind::InvalidData => counts.damaged += 1,
            Err(error) => return Err(error.into()),
        }
        if weight >= MAX_BATCH {
            adopt(catalog, store, std::mem::take(&mut batch), &mut counts).await?;
            weight = 0;
        }
    }
    adopt(catalog, store, batch, &mut counts).await.map(|()| counts)
}

/// Writes the new roots before the records. If this is interrupted, the next reindex adopts those roots.
async fn adopt(
    catalog: &Catalog,
    store: &Store,
    mut batch: HashMap<Id, (Id, Record)>,
    counts: &mut Reindexed,
) -> Result<()> {
    for known in catalog.known_records(&batch.keys().cloned().collect::<Vec<_>>()).await? {
        batch.remove(&known);
    }
    let adopter = catalog.clone();
    let batch = ask(store, move |store| {
        let moved = || batch.iter().filter(|(id, (root, _))| *root != adopter.adopted_root_id(id));
        let old = moved().map(|(_, (root, _))| root.clone()).collect();
        let new = moved().map(|(id, (_, record))| (adopter.adopted_root_id(id), record.root()));
        adoption::adopt(store, old, new)?;
        Ok(batch)
    })
    .await?;
    catalog.note_adopted(&batch.keys().cloned().collect::<Vec<_>>()).await?;

    let mut templates = Vec::new();
    for (_, record) in batch.into_values() {
        match record {
            Record::Template(template) => templates.push(*template),
            Record::Sandbox(sandbox) => {
                counts.sandboxes += u64::from(catalog.restore_sandbox(&sandbox).await?)
            }
        }
    }
    counts.templates += catalog.restore_templates(templates).await?;
    Ok(())
}
