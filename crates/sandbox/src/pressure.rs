//! What is done when memory runs low, so that the host's OOM killer never has to decide.
//!
//! First idle guests' balloons make them drop their page cache. Then the idlest sandboxes are put to sleep.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use aenv_store::Id;
use tokio::time::{sleep, timeout};

use crate::lifecycle::Request;
use crate::orders::{Order, Outcome};
use crate::room::{Pressure, Tenant};
use crate::{Sandboxes, lock};

const INTERVAL: Duration = Duration::from_millis(250);
/// How long a sandbox must have had no call before it makes way for another.
const QUIET: Duration = Duration::from_secs(5);
const CPU_SAMPLE: Duration = Duration::from_millis(100);
/// One that is stuck must not hold up the choice of the next.
const SLEEP_PATIENCE: Duration = Duration::from_secs(10);
const SQUEEZE_LASTS: Duration = Duration::from_secs(30);
/// Inflating writes to the guest's table of pages, so it pays only for a cache of some size.
const WORTH_SQUEEZING: u64 = 64 << 20;
/// Left to a squeezed guest besides what it uses.
const BREATHING_SPACE: u64 = 48 << 20;

impl Sandboxes {
    pub(crate) async fn relieve_pressure(self) {
        let room = &self.context.node.room;
        // When each was last squeezed, and last failed to sleep.
        let (mut squeezed, mut sleepless) = (HashMap::new(), HashMap::new());
        while !lock(&self.context.inboxes).closed {
            let pressure =
                room.measure().inspect_err(|error| tracing::error!("cannot measure memory: {error}"));
            if let Ok(pressure @ (Pressure::Tight | Pressure::Crowded | Pressure::Short)) = pressure {
                self.context.node.drop_spares().await;
                self.squeeze_idle(&mut squeezed);
                if pressure != Pressure::Tight && self.put_one_to_sleep(pressure, &mut sleepless).await {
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

    /// Says whether there was one to try.
    async fn put_one_to_sleep(&self, pressure: Pressure, sleepless: &mut HashMap<Id, Instant>) -> bool {
        sleepless.retain(|_, when| when.elapsed() < SLEEP_PATIENCE);
        let mut tenants = self.context.node.room.tenants();
        tenants.retain(|tenant| !sleepless.contains_key(&tenant.id));
        let before: Vec<_> = tenants.iter().map(|tenant| tenant.usage().cpu_time).collect();
        sleep(CPU_SAMPLE).await;
        let idleness = |(tenant, before): (Tenant, Duration)| {
            let computes = tenant.usage().cpu_time.saturating_sub(before) > CPU_SAMPLE / 4;
            (tenant.id, Idleness { quiet_for: tenant.calls.quiet_for(), computes })
        };
        let Some(id) = choose(tenants.into_iter().zip(before).map(idleness), pressure) else { return false };

        let order = match pressure {
            Pressure::Short => Order::Apply(Request::Sleep),
            _ => Order::IfQuiet(QUIET, Request::Sleep),
        };
        // The second request returns once its VM is gone.
        let sleeping = async { self.order(&id, order).await.and(self.apply(&id, Request::Look).await) };
        match timeout(SLEEP_PATIENCE, sleeping).await {
            Ok(Ok(Outcome { agent: None, .. })) => {
                tracing::warn!("memory is short: sandbox {id} sleeps until its next call")
            }
            _ => _ = sleepless.insert(id, Instant::now()),
        }
        true
    }
}

fn is_quiet(tenant: &Tenant) -> bool {
    tenant.calls.quiet_for() >= Some(QUIET)
}

#[derive(Clone, Copy)]
struct Idleness {
    /// Nothing, while a call is under way.
    quiet_for: Option<Duration>,
    computes: bool,
}

/// Sleep breaks a call and stalls a computation. A newcomer is no reason for that; the host's safety is.
fn choose<T>(candidates: impl Iterator<Item = (T, Idleness)>, pressure: Pressure) -> Option<T> {
    let is_idle = |Idleness { quiet_for, computes }| quiet_for >= Some(QUIET) && !computes;
    let candidates = candidates.filter(|(_, own)| pressure == Pressure::Short || is_idle(*own));
    candidates
        .min_by_key(|(_, own)| (own.quiet_for.is_none(), own.computes, Reverse(own.quiet_for)))
        .map(|it| it.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_idlest_goes_first_and_a_busy_one_only_for_the_hosts_sake() {
        let ranked =
            [(Some(60), false), (Some(6), false), (Some(1), false), (Some(600), true), (None, false)];
        let ranked =
            ranked.map(|(quiet, computes)| Idleness { quiet_for: quiet.map(Duration::from_secs), computes });
        for first in 0..ranked.len() {
            let rest = || ranked.into_iter().enumerate().skip(first).rev();
            assert_eq!(choose(rest(), Pressure::Short), Some(first));
            assert_eq!(choose(rest(), Pressure::Crowded), (first < 2).then_some(first));
        }
    }
}
