//! Ends the VMs whose disks or memory have failed them, so that none hangs or runs on with wrong data.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_machine::Machines;
use aenv_storaged::Severity;
use aenv_types::VmId;

use crate::command::Command;
use crate::registry::Registry;

const INTERVAL: Duration = Duration::from_millis(500);

pub(crate) async fn watch(registry: &Arc<Registry>, machines: &Arc<Machines>) {
    let mut known = HashMap::new();
    loop {
        if let Ok(faults) = machines.storage().faults().await {
            for (vm, fault) in faults.iter().filter(|(vm, fault)| known.get(*vm) != Some(*fault)) {
                let is_fatal = fault.severity == Severity::Fatal;
                tokio::spawn(respond(registry.clone(), machines.clone(), vm.clone(), is_fatal));
            }
            known = faults;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// A failed read of a shared layer may have been another VM's. The guest then still answers, and runs on with the
/// fault noted in its record.
async fn respond(registry: Arc<Registry>, machines: Arc<Machines>, vm: VmId, is_fatal: bool) {
    let has_stopped_answering = async {
        let sandbox = machines.inventory().owners([vm.clone()]).ok()?.pop()?;
        registry.send(&sandbox, Command::CheckFault).await.ok()?.agent?.health().await.err()
    };
    if (is_fatal || has_stopped_answering.await.is_some())
        && let Err(error) = machines.inventory().kill(&vm)
    {
        tracing::error!("cannot end the VM {vm}: {error}");
    }
}
