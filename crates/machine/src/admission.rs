//! Whose turn it is to start a VM. Starting more at once than the CPUs can serve only makes every start slow.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_host::Usage;
use aenv_sync::FairSemaphore;
use aenv_types::Project;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::budget::MemoryBudget;
use crate::error::Result;

/// A guest that computes for longer is doing work of its own, so its start goes on without holding others up.
const MAX_TURN: Duration = Duration::from_secs(2);
/// A VMM that uses less than a tenth of a CPU for this long is waiting for its guest or for the store.
const SAMPLE: Duration = Duration::from_millis(200);
/// How long a start that has a caller waits for memory.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct Admission {
    /// The starts that only fill the pools count as one more project.
    turns: FairSemaphore<Option<Project>>,
    budget: Arc<MemoryBudget>,
}

/// It ends when it is dropped, or after [`MAX_TURN`].
pub(crate) struct Turn {
    vmm: oneshot::Sender<PathBuf>,
    holder: AbortOnDropHandle<()>,
}

impl Admission {
    pub(crate) fn new(at_once: usize, budget: Arc<MemoryBudget>) -> Self {
        Self { turns: FairSemaphore::new(at_once), budget }
    }

    /// Waits for a turn, and then for memory.
    pub(crate) async fn wait_for_turn(&self, project: Option<&Project>) -> Result<Turn> {
        let began = Instant::now();
        let _queued = self.budget.enqueue();
        let permit = self.turns.acquire(&project.cloned()).await;
        let memory = self.budget.reserve(began, project.map_or(Duration::ZERO, |_| MEMORY_TIMEOUT)).await?;
        let (vmm, process) = oneshot::channel::<PathBuf>();
        let holding = async move {
            let _memory = memory;
            if let Ok(process) = process.await {
                until_idle(&process).await;
            }
            drop(permit);
            std::future::pending::<()>().await;
        };
        let holder = tokio::spawn(async { _ = timeout(MAX_TURN, holding).await });
        Ok(Turn { vmm, holder: AbortOnDropHandle::new(holder) })
    }
}

impl Turn {
    /// Keeps the turn until the handle is dropped, but only while the process `vmm` computes.
    pub(crate) fn hold_while_busy(self, vmm: PathBuf) -> AbortOnDropHandle<()> {
        let _ = self.vmm.send(vmm);
        self.holder
    }
}

async fn until_idle(process: &Path) {
    let cpu_time = || Usage::of(process).unwrap_or_default().cpu_time;
    loop {
        let before = cpu_time();
        sleep(SAMPLE).await;
        if cpu_time().saturating_sub(before) < SAMPLE / 10 {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::locks::Locks;

    #[tokio::test(start_paused = true)]
    async fn a_start_gives_up_its_turn_as_soon_as_its_vmm_waits() {
        let mut waiting = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let budget = MemoryBudget::new(None, Locks::temporary(), Default::default()).unwrap();
        let (admission, project) = (Admission::new(1, budget), Project::default());
        let turn = admission.wait_for_turn(Some(&project)).await.unwrap();
        let _stuck = turn.hold_while_busy(format!("/proc/{}", waiting.id()).into());

        // The clock is simulated.
        let next = timeout(MAX_TURN / 2, admission.wait_for_turn(Some(&project))).await;
        waiting.kill().and_then(|()| waiting.wait()).unwrap();
        assert!(matches!(next, Ok(Ok(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_start_that_never_gets_a_vmm_does_not_keep_its_turn() {
        let admission =
            Admission::new(1, MemoryBudget::new(None, Locks::temporary(), Default::default()).unwrap());
        let _stuck = admission.wait_for_turn(None).await.unwrap();
        assert!(matches!(timeout(2 * MAX_TURN, admission.wait_for_turn(None)).await, Ok(Ok(_))));
    }
}
