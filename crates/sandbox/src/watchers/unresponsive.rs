//! Fails the calls that wait for an agent that has stopped answering. They would otherwise hang until their own limits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_machine::{Agent, Machines};
use aenv_types::SandboxId;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::lifecycle::Input;
use crate::registry::Registry;

const INTERVAL: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(15);
/// One probe may have met a pause, or the end of a wait for the store.
const PROBES: usize = 2;

pub(crate) async fn watch(registry: &Arc<Registry>, machines: &Arc<Machines>) {
    let mut checks: HashMap<SandboxId, JoinHandle<_>> = HashMap::new();
    loop {
        checks.retain(|_, check| !check.is_finished());
        let called = machines.budget().vms().into_iter().filter(|vm| vm.calls.quiet_for().is_none());
        for id in called.filter_map(|vm| vm.sandbox) {
            let check = || tokio::spawn(check(registry.clone(), machines.clone(), id.clone()));
            checks.entry(id.clone()).or_insert_with(check);
        }
        sleep(INTERVAL).await;
    }
}

/// A guest that waits for the store or for memory is not at fault, and its calls go on waiting.
async fn check(registry: Arc<Registry>, machines: Arc<Machines>, id: SandboxId) -> Option<()> {
    // This waits for any transition under way.
    let agent = async || registry.apply(&id, Input::Look).await.ok()?.agent.map(Agent::unnoticed);
    let vm = machines.inventory().vm_of(&id)?;
    for _ in 0..PROBES {
        let probed = agent().await?;
        let has_answered = timeout(PROBE_TIMEOUT, probed.ping()).await.is_ok();
        (!has_answered && !machines.storage().is_stalled(&vm).await.unwrap_or(true)).then_some(())?;
    }
    let agent = agent().await.filter(|_| machines.inventory().vm_of(&id) == Some(vm))?;
    tracing::warn!("the agent of sandbox {id} does not answer, so its calls fail");
    agent.fail_calls();
    Some(())
}
