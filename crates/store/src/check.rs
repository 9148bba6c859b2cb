//! Checks that everything which the GC roots and a catalog's records need is in the bucket, and undamaged.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex};

use aenv_sync::lock;
use aenv_types::{GcRoot, Holder, Id, Snapshot};
use serde::Serialize;

use crate::bucket::REQUESTS_AT_ONCE;
use crate::references::needs;
use crate::{Layers, Shelf, in_parallel};

const MAX_PROBLEMS_SHOWN: usize = 100;
/// How many checked objects are remembered. Past this, a shared layer may be checked twice.
const MAX_REMEMBERED: usize = 200_000;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Findings {
    /// How many templates, snapshots, sandboxes and base snapshots were checked.
    pub checked: u64,
    pub damaged: u64,
    /// Descriptions of the first hundred problems.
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

/// Opens every layer, which reads its index. With `read_all`, also tests every block's checksum.
///
/// `known` are the GC roots that the catalog accounts for. `unrooted` are the GC roots that the catalog's records
/// need and the bucket lacks.
pub fn check(
    layers: &Arc<Layers>,
    read_all: bool,
    known: &HashSet<Id>,
    unrooted: &HashMap<Id, GcRoot>,
) -> io::Result<Findings> {
    let store = layers.store();
    let findings = Mutex::new(Findings::default());
    let sound = Mutex::new(HashSet::new());
    let check_object = |(shelf, id): (Shelf, Id)| {
        if lock(&sound).contains(&id) {
            return Ok(());
        }
        match shelf {
            Shelf::States => store.bucket().state(&id).map(drop)?,
            _ if read_all => layers.verify(&id.clone().into())?,
            _ => layers.file(&id.clone().into(), None).layer().map(drop)?,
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
            let manifest = store.bucket().document::<Snapshot>(Shelf::Manifests, id)?;
            let manifest =
                manifest.ok_or_else(|| io::Error::other(format!("the manifest {id} is missing")))?;
            needs(&manifest).into_iter().try_for_each(check_object)
        })
    };
    in_parallel(unrooted, REQUESTS_AT_ONCE, |(id, root)| {
        let outcome = check_root(root).and(Err(io::Error::other(
            "it is whole, but its root is missing or out of date: run `aenv store gc`, which writes it again",
        )));
        lock(&findings).add(&root.record_id().unwrap_or(id.clone()), outcome);
        Ok(())
    })?;
    let others = store.ids(Shelf::Roots).filter(|id| !id.as_ref().is_ok_and(|id| unrooted.contains_key(id)));
    store.each_root(others, |id, root| {
        match root {
            // These objects may be being collected, and losing them loses no user's data.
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
