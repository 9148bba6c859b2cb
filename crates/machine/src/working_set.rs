//! The pages that a guest needs to wake. Reading them all at once, while its VMM loads, saves a fault for each.
//!
//! They are mostly the kernel's and the agent's code, so they are the same for all that descend from one base snapshot.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::num::NonZero;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_host::Run;
use aenv_sync::{blocking, lock};
use aenv_types::{LayerId, Memory};
use aenv_vmm::Vm;
use rustix::fs::Advice;
use tokio::task::spawn_blocking;

/// The kernel reads no more for one piece of advice.
const READ_AHEAD: usize = 128 << 10;
/// A guest that touches more while it wakes is doing work of its own.
const MAX_BYTES: usize = 32 << 20;
/// Callers can have any number of base snapshots made. What is forgotten is learned again at the next start.
const MAX_KNOWN: usize = 256;

/// The key is the lowest layer of memory, which is the base snapshot's.
#[derive(Default)]
pub(crate) struct WorkingSets(Mutex<HashMap<LayerId, Arc<[Run]>>>);

impl WorkingSets {
    /// Notes the pages of a guest that has just woken, unless those of its base snapshot are known.
    pub(crate) async fn learn(&self, memory: &Memory, vm: &Vm) {
        if let Some(base) = memory.layers.first().filter(|base| !lock(&self.0).contains_key(*base))
            && let Ok(mapping) = vm.memory().await
            && let Ok(runs) = blocking(move || mapping.resident()).await
            && runs.iter().map(|run| run.length).sum::<usize>() <= MAX_BYTES
        {
            let pieces = runs.into_iter().flat_map(|run| run.cut(READ_AHEAD)).collect();
            let mut known = lock(&self.0);
            if known.len() >= MAX_KNOWN {
                known.clear();
            }
            known.insert(base.clone(), pieces);
        }
    }

    /// Reads the pages in the background. What fails here is read when the guest needs it.
    pub(crate) fn prefetch(&self, memory: &Memory, file: &Path) {
        let Some(runs) = memory.layers.first().and_then(|base| lock(&self.0).get(base).cloned()) else {
            return;
        };
        let path = file.to_owned();
        spawn_blocking(move || {
            let file = File::open(path)?;
            let advise = |run: &Run| {
                rustix::fs::fadvise(&file, run.offset, NonZero::new(run.length as u64), Advice::WillNeed)
            };
            runs.iter().try_for_each(advise).map_err(io::Error::from)
        });
    }
}
