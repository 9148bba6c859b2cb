//! The pages that a guest needs to wake. Reading them all at once, while its VMM loads, saves a fault for each.
//!
//! They are mostly the kernel's and the agent's code, so they are the same for all that descend from one blank.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::num::NonZero;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_host::Run;
use aenv_sync::lock;
use aenv_types::{Id, Memory};
use aenv_vmm::Vm;
use rustix::fs::Advice;
use tokio::task::spawn_blocking;

/// The kernel reads no more for one piece of advice.
const READ_AHEAD: usize = 128 << 10;
/// A guest that touches more while it wakes is doing work of its own.
const LARGEST: usize = 32 << 20;
/// Callers can have any number of blanks made. What is forgotten is learned again at the next start.
const MAX_KNOWN: usize = 256;

/// By the lowest layer of memory.
#[derive(Default)]
pub(crate) struct WorkingSets(Mutex<HashMap<Id, Arc<[Run]>>>);

impl WorkingSets {
    /// From a guest that has just woken, unless one of its kind has been seen.
    pub(crate) async fn learn(&self, memory: &Memory, vm: &Vm) {
        if let Some(blank) = memory.layers.first().filter(|blank| !lock(&self.0).contains_key(*blank))
            && let Ok(mapping) = vm.memory().await
            && let Ok(Ok(runs)) = spawn_blocking(move || mapping.resident()).await
            && runs.iter().map(|run| run.length).sum::<usize>() <= LARGEST
        {
            let pieces = runs.into_iter().flat_map(|run| run.cut(READ_AHEAD)).collect();
            let mut known = lock(&self.0);
            if known.len() >= MAX_KNOWN {
                known.clear();
            }
            known.insert(blank.clone(), pieces);
        }
    }

    /// In the background. What fails here is read when the guest needs it.
    pub(crate) fn prefetch(&self, memory: &Memory, file: &Path) {
        let Some(runs) = memory.layers.first().and_then(|blank| lock(&self.0).get(blank).cloned()) else {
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
