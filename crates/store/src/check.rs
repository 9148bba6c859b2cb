//! Whether the bucket has, whole, all that its roots need.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, Mutex};

use aenv_layer::Source;
use serde::Serialize;

use crate::{Holder, Id, Layers, Root, Shelf, Snapshot, Store, lock};

const MOST_PROBLEMS_SHOWN: usize = 100;
/// Past this, a shared layer is merely checked again.
const MOST_REMEMBERED: usize = 200_000;

#[derive(Default, Serialize)]
pub struct Findings {
    /// Templates, snapshots, sandboxes and blanks.
    pub checked: u64,
    pub damaged: u64,
    /// The first hundred.
    pub problems: Vec<String>,
}

impl Store {
    /// Opens every layer, which reads its index. With `read_all`, also tests every block's checksum.
    pub fn check(&self, layers: &Arc<Layers>, read_all: bool) -> io::Result<Findings> {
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
            if sound.len() == MOST_REMEMBERED {
                sound.clear();
            }
            sound.insert(id);
            Ok(())
        };
        let check_root = |root: Root| {
            root.manifests.iter().try_for_each(|id| {
                let manifest = self.stored::<Snapshot>(Shelf::Manifests, id)?;
                let manifest =
                    manifest.ok_or_else(|| io::Error::other(format!("the manifest {id} is missing")))?;
                manifest.needs().into_iter().try_for_each(check_object)
            })
        };
        self.each_root(|holder, root| {
            // What these name may be going, and is no loss.
            if root
                .as_ref()
                .is_ok_and(|root| matches!(root.holder, Holder::Ended { .. } | Holder::Build { .. }))
            {
                return Ok(());
            }
            let (outcome, mut findings) = (root.and_then(check_root), lock(&findings));
            findings.checked += 1;
            if let Err(error) = outcome {
                findings.damaged += 1;
                findings.problems.push(format!("{holder}: {error}"));
                findings.problems.truncate(MOST_PROBLEMS_SHOWN);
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
