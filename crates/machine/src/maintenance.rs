//! What goes on in the background: refilling the pools, and trimming the base snapshots.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_types::{Egress, Holder, Id, Keep, ManifestId, Snapshot};
use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::error::Error;
use crate::machine::{Machine, MachineHandle, image_identity};
use crate::machines::Machines;
use crate::pools::template_memory::LIFETIME;
use crate::start::{Purpose, Start, Uplink};
use crate::timer::PhaseTimer;

/// The pools are emptied after this long without a start.
const MAX_IDLE: Duration = Duration::from_secs(3600);
/// A new sandbox's first command should not share a CPU with the refill that follows it. That takes several times
/// as long as a start from the pool, so the refill waits for this multiple of the start's time, within these limits.
const REFILL_DELAY_FACTOR: u32 = 8;
const MIN_REFILL_DELAY: Duration = Duration::from_millis(100);
const MAX_REFILL_DELAY: Duration = Duration::from_secs(2);

/// Runs until `closing` is cancelled. It then finishes the VMs that it is starting, and empties the pools.
pub async fn maintain(machines: Arc<Machines>, closing: CancellationToken) {
    let pools = machines.pools();
    let refilling = async {
        while let Some(demand) = closing.run_until_cancelled(timeout(MAX_IDLE, pools.demand())).await {
            match demand {
                Ok(start_time) => {
                    let delay = (REFILL_DELAY_FACTOR * start_time).clamp(MIN_REFILL_DELAY, MAX_REFILL_DELAY);
                    closing.run_until_cancelled(sleep(delay)).await;
                }
                Err(_) => pools.empty().await,
            }
            refill(&machines, &closing).await;
        }
        pools.empty_now().await;
    };
    let caching = async {
        let mut captures = JoinSet::new();
        while let Some(due) = closing.run_until_cancelled(pools.template_memory.take_due()).await {
            while captures.try_join_next().is_some() {}
            for (key, template) in due {
                captures.spawn(cache_template_memory(machines.clone(), key, template));
            }
        }
        captures.join_all().await;
    };
    tokio::join!(refilling, caching, closing.run_until_cancelled(machines.base_snapshots().keep_trimming()));
}

async fn refill(machines: &Machines, closing: &CancellationToken) {
    let pools = machines.pools();
    let may_add = || !closing.is_cancelled() && !machines.budget().is_tight();
    let _refilling = pools.begin_refill().await;
    // VMs come first, because each uses up a pooled VMM.
    while may_add()
        && let Some((manifest, mounted)) = pools.due_vm()
    {
        let started = start_pooled_vm(machines, mounted).await;
        let machine = started.inspect_err(|error| tracing::warn!("cannot pool a VM: {error:#}")).ok();
        pools.add_vm(manifest, machine);
    }
    pools.trim().await;
    while may_add()
        && let Some(size) = pools.due_vmm()
    {
        match machines.spawn_for_pool(size).await {
            Ok(vmm) => pools.add_vmm(size, vmm),
            Err(Error::Full) => break,
            Err(error) => return tracing::warn!("cannot pool a VMM: {error:#}"),
        }
        pools.trim().await;
    }
}

async fn start_pooled_vm(machines: &Machines, mounted: Snapshot) -> Result<Machine> {
    let mut machine = start(machines, mounted, &Egress::default()).await?;
    if let Err(error) = machine.set_aside().await {
        machine.stop().await;
        return Err(error);
    }
    Ok(machine)
}

async fn cache_template_memory(machines: Arc<Machines>, key: Id, template: Snapshot) {
    match capture_mounted(&machines, template).await {
        Ok((manifest, mounted)) => machines.pools().template_memory.insert(key, manifest, mounted),
        Err(error) => tracing::warn!("the template {key} stays cold: {error:#}"),
    }
}

async fn capture_mounted(machines: &Machines, template: Snapshot) -> Result<(ManifestId, Snapshot)> {
    let mut machine = start(machines, template, &Egress::offline()).await?;
    let captured = machines.capture(&mut machine, Keep::Everything, &mut PhaseTimer::start()).await;
    machine.stop().await;

    let mounted = captured?;
    let holder = Holder::RunningSandbox { until: SystemTime::now() + LIFETIME };
    Ok((machines.put_with_root(&mounted, holder)?, mounted))
}

async fn start(machines: &Machines, snapshot: Snapshot, rules: &Egress) -> Result<Machine> {
    let identity = image_identity(&snapshot.image.defaults);
    let start = Start { purpose: Purpose::Cache, identity, uplink: Uplink::New(rules) };
    Ok(machines.acquire(start, snapshot.into(), &mut PhaseTimer::start()).await?.0)
}
