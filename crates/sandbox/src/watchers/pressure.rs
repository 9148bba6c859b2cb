//! Frees memory when it runs low, so that the host's OOM killer never has to decide.
//!
//! First the balloons of idle guests make them drop their page cache. Then VMs are [evicted](aenv_machine::evict).

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_machine::{MIN_QUIET, Machines, Pressure, evict};
use aenv_types::SandboxId;
use tokio::time::sleep;

use crate::command::{Command, Outcome};
use crate::lifecycle::Input;
use crate::registry::Registry;

const INTERVAL: Duration = Duration::from_millis(250);
const BALLOON_TIME: Duration = Duration::from_secs(30);
/// Inflating a balloon writes to the guest's table of pages, so it pays only for a page cache of this size.
const MIN_RECLAIM: u64 = 64 << 20;
/// What the balloon leaves to a guest, besides the memory that it uses.
const HEADROOM: u64 = 48 << 20;

/// Nothing here waits for a VM, which may itself be waiting for the store.
pub(crate) async fn watch(registry: &Arc<Registry>, machines: &Arc<Machines>) {
    let mut inflated_at: HashMap<SandboxId, Instant> = HashMap::new();
    loop {
        let pressure = machines.budget().measure().unwrap_or_else(|error| {
            tracing::error!("cannot measure memory: {error}");
            Pressure::None
        });
        if pressure != Pressure::None {
            let pooling = machines.clone();
            tokio::spawn(async move { pooling.pools().empty_now().await });
            inflated_at.retain(|_, when| when.elapsed() < 2 * BALLOON_TIME);
            for vm in machines.budget().vms().iter().filter(|vm| vm.calls.quiet_for() >= Some(MIN_QUIET)) {
                let Some(id) = vm.sandbox.clone().filter(|id| !inflated_at.contains_key(id)) else {
                    continue;
                };
                inflated_at.insert(id.clone(), Instant::now());
                if vm.measure().private_bytes > MIN_RECLAIM {
                    tokio::spawn(inflate_balloon(registry.clone(), id));
                }
            }
        }
        match pressure {
            Pressure::None | Pressure::Tight => sleep(INTERVAL).await,
            Pressure::Crowded | Pressure::Short => evict(machines.budget()).await,
        }
    }
}

/// A failure needs no handling, because a guest that does not cooperate is evicted in its turn.
async fn inflate_balloon(registry: Arc<Registry>, id: SandboxId) -> Option<()> {
    let Outcome { sandbox, agent, .. } = registry.apply(&id, Input::Look).await.ok()?;
    let usage = agent?.usage().await.ok()?.pop().filter(|usage| usage.memory_cached > MIN_RECLAIM)?;
    let total = usage.memory_total.min(sandbox.settings.shape.memory_bytes());
    let surplus = total.saturating_sub(usage.memory_used).saturating_sub(HEADROOM);
    registry.send(&id, Command::SetBalloon((surplus >> 20).try_into().ok()?)).await.ok()?;
    sleep(BALLOON_TIME).await;
    registry.send(&id, Command::SetBalloon(0)).await.ok().map(drop)
}
