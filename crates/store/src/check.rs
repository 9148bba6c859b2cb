//! Whether the bucket has, whole, all that its roots and a catalog's records need.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex};

use aenv_layer::Source;
use aenv_sync::lock;
use aenv_types::{GcRoot, Holder, Id, Snapshot};
use serde::Serialize;

use crate::references::needs;
use crate::store::WIDTH;
use crate::{Layers, Shelf, Store, in_parallel};

const MAX_PROBLEMS_SHOWN: usize = 100;
/// Past this, a shared layer is merely checked again.
const MAX_REMEMBERED: usize = 200_000;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Findings {
    /// Templates, snapshots, sandboxes and blanks.
    pub checked: u64,
    pub damaged: u64,
    /// The first hundred.
    pub problems: Vec<String>,
    /// Templates, snapshots and paused sandboxes that only the store has. They may be another server's.
    pub not_in_catalog: u64,
}

impl Findings {
    fn add(&mut self, subject: &Id, outcome: io::Result<()>) {
        self.checked += 1;
        if let Err(error) = outcome {
            self.damaged += 1;
            self.problems.push(format!("{subject}: {error}"));
            self.problems.truncate(MAX_PROBLEMS_SHOWN);
        }
    }
}

impl Store {
    /// Opens every layer, which reads its index. With `read_all`, also tests every block's checksum.
    ///
    /// `known` are the roots that the catalog accounts for. `unrooted` has, by their IDs, the roots that its records
    /// need and the bucket lacks.
    pub fn check(
        &self,
        layers: &Arc<Layers>,
        read_all: bool,
        known: &HashSet<Id>,
        unrooted: &HashMap<Id, GcRoot>,
    ) -> io::Result<Findings> {
        let (findings, sound) = (Mutex::new(Findings::default()), Mutex::new(HashSet::new()));
        let check_object = |(shelf, id): (Shelf, Id)| {
            if lock(&sound).contains(&id) {
                return Ok(());
            }
            match shelf {
                Shelf::States => self.stored_state(&id).map(drop)?,
                _ => check_layer(layers, &id, read_all)?,
            }
            let mut sound = lock(&sound);
            if sound.len() == MAX_REMEMBERED {
                sound.clear();
            }
            sound.insert(id);
            Ok(())
        };
        let check_root = |root: &GcRoot| {
            root.manifests.iter().try_for_each(|id| {
                let manifest = self.stored::<Snapshot>(Shelf::Manifests, id)?;
                let manifest =
                    manifest.ok_or_else(|| io::Error::other(format!("the manifest {id} is missing")))?;
                needs(&manifest).into_iter().try_for_each(check_object)
            })
        };
        in_parallel(unrooted, WIDTH, |(id, root)| {
            let outcome = check_root(root).and(Err(io::Error::other(
                "it is whole, but its root is missing or out of date: run `aenv store gc`, which writes it again",
            )));
            lock(&findings).add(&root.record_id().unwrap_or(id.clone()), outcome);
            Ok(())
        })?;
        let others =
            self.ids(Shelf::Roots).filter(|id| !id.as_ref().is_ok_and(|id| unrooted.contains_key(id)));
        self.each_root(others, |id, root| {
            match root {
                // What these name may be going, and is no loss.
                None | Some(Ok(GcRoot { holder: Holder::Ended { .. } | Holder::Build { .. }, .. })) => {}
                Some(Err(error)) => lock(&findings).add(&id, Err(error)),
                Some(Ok(root)) => {
                    let outcome = check_root(&root);
                    let mut findings = lock(&findings);
                    findings.not_in_catalog += u64::from(root.record().is_some() && !known.contains(&id));
                    findings.add(&root.record_id().unwrap_or(id), outcome);
                }
            }
            Ok(())
        })?;
        Ok(std::mem::take(&mut lock(&findings)))
    }
}

impl Layers {
    /// Reads all of a layer, and so tests every checksum.
    pub fn verify(self: &Arc<Self>, id: &Id) -> io::Result<()> {
        check_layer(self, id, true)
    }
}

fn check_layer(layers: &Arc<Layers>, id: &Id, read_all: bool) -> io::Result<()> {
    const STEP: u64 = 1 << 20;
    let file = layers.file(id, None);
    file.layer()?;
    for start in (0..if read_all { file.size().div_ceil(STEP) } else { 0 }).map(|step| step * STEP) {
        file.read_range(start, STEP.min(file.size() - start))
            .map_err(|error| crate::about(format!("the layer {id}"), &error))?;
    }
    Ok(())
}
