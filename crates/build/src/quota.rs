//! Waiting until a step's VM fits in its project's quota.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, Demand, Reservation};
use aenv_sync::InUse;
use aenv_types::{Id, Project, Shape};
use anyhow::{Result, bail};
use tokio::sync::Mutex;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Quotas {
    catalog: Catalog,
    /// Another node may free room, so the catalog must be polled, and only the first step in each queue polls it.
    /// Each size of VM has its own queue, so that a VM that does not fit delays none that does.
    queues: InUse<(Project, u32, u32), Mutex<()>>,
}

impl Quotas {
    pub(crate) fn new(catalog: Catalog) -> Self {
        Self { catalog, queues: InUse::default() }
    }

    /// Waits until the quota has room for a VM of `shape`. If it has to wait, it logs the reason once.
    pub(crate) async fn admit(
        &self,
        project: &Project,
        shape: Shape,
        say: &(dyn Fn(String) + Sync),
    ) -> Result<Reservation> {
        let catalog = self.catalog.of(project);
        let vm = Id::random();
        let began = Instant::now();
        let queue = self.queues.get_or((project.clone(), shape.vcpus, shape.memory_mib), Arc::default);
        let mut first = None;
        loop {
            let excess = match catalog.reserve(&vm, Demand::BuildVm(shape)).await? {
                Ok(reservation) => return Ok(reservation),
                Err(excess) => excess,
            };
            if excess.is_hopeless() {
                bail!(
                    "{excess}, and this step alone needs {}: ask for less, or have it raised with `aenv quota set`",
                    excess.asked
                );
            }
            if first.is_none() {
                say(format!("waiting, because {excess}"));
                first = Some(queue.lock().await);
            } else {
                tokio::time::sleep((began.elapsed() / 8).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
            }
        }
    }
}
