//! What is done when memory runs low, so that the host's OOM killer never has to decide.
//!
//! First idle guests' balloons make them drop their page cache. Then VMs are [evicted](crate::eviction).

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aenv_types::Id;
use tokio::time::sleep;

use crate::Sandboxes;
use crate::eviction::{QUIET, evict};
use crate::lifecycle::Request;
use crate::orders::{Order, Outcome};
use crate::room::{Pressure, Tenant};

const INTERVAL: Duration = Duration::from_millis(250);
const SQUEEZE_LASTS: Duration = Duration::from_secs(30);
/// Inflating writes to the guest's table of pages, so it pays only for a cache of some size.
const WORTH_SQUEEZING: u64 = 64 << 20;
/// Left to a squeezed guest besides what it uses.
const BREATHING_SPACE: u64 = 48 << 20;

impl Sandboxes {
    pub(crate) async fn relieve_pressure(self) {
        let node = &self.context.node;
        // When each was last squeezed.
        let mut squeezed = HashMap::new();
        loop {
            let pressure =
                node.room.measure().inspect_err(|error| tracing::error!("cannot measure memory: {error}"));
            // Nothing here waits for a VM, which may itself be waiting for the store.
            if let Ok(pressure @ (Pressure::Tight | Pressure::Crowded | Pressure::Short)) = pressure {
                let pooling = node.clone();
                tokio::spawn(async move { pooling.drop_ready_spares().await });
                self.squeeze_idle(&mut squeezed);
                if pressure != Pressure::Tight {
                    evict(&node.room).await;
                    continue;
                }
            }
            sleep(INTERVAL).await;
        }
    }

    fn squeeze_idle(&self, squeezed: &mut HashMap<Id, Instant>) {
        squeezed.retain(|_, when| when.elapsed() < 2 * SQUEEZE_LASTS);
        for tenant in self.context.node.room.tenants() {
            if is_quiet(&tenant) && !squeezed.contains_key(&tenant.id) {
                squeezed.insert(tenant.id.clone(), Instant::now());
                if tenant.usage().private_bytes > WORTH_SQUEEZING {
                    tokio::spawn(self.clone().squeeze(tenant.id));
                }
            }
        }
    }

    /// A guest that does not cooperate is put to sleep in its turn, so a failure needs no more than an end.
    async fn squeeze(self, id: Id) -> Option<()> {
        let Outcome { sandbox, agent, .. } = self.apply(&id, Request::Look).await.ok()?;
        let usage = agent?.usage().await.ok()?.pop().filter(|usage| usage.memory_cached > WORTH_SQUEEZING)?;
        let total = usage.memory_total.min(sandbox.settings.shape.memory_bytes());
        let surplus = total.saturating_sub(usage.memory_used).saturating_sub(BREATHING_SPACE);
        self.order(&id, Order::Squeeze((surplus >> 20).try_into().ok()?)).await.ok()?;
        sleep(SQUEEZE_LASTS).await;
        self.order(&id, Order::Squeeze(0)).await.ok().map(drop)
    }
}

fn is_quiet(tenant: &Tenant) -> bool {
    tenant.calls.quiet_for() >= Some(QUIET)
}
