//! Brings a sandbox's usage and its record up to date with its VM.

use aenv_guest_protocol::environment::Variables;
use aenv_guest_protocol::redact::redact_start;
use aenv_machine::{LinkHandle, MachineHandle, Measurement};
use aenv_types::Sandbox;
use tokio::task::JoinHandle;

use super::owned::Owned;
use crate::machines::MachineProvider;
use crate::recorder::CommandLog;

pub(super) fn start_measuring<M: MachineProvider>(owned: &Owned<M>) -> Option<JoinHandle<Measurement>> {
    owned.vm.running()?.measure()
}

pub(super) async fn add_usage<M: MachineProvider>(
    owned: &Owned<M>,
    sandbox: &mut Sandbox,
    measuring: Option<JoinHandle<Measurement>>,
) -> Option<()> {
    let Measurement { sample, refusals } = measuring?.await.ok()?;
    sandbox.usage.add((owned.context.now)(), sample);
    let commands = owned.vm.agent()?.commands();
    sandbox.has_open_commands = commands.may_have_any();
    if !refusals.is_empty() {
        // A name that was looked up may hold a secret, and has lost its letter case.
        let variables = commands.variables();
        let variables =
            Variables::from_iter(variables.iter().map(|(name, value)| (name.clone(), value.to_lowercase())));
        let recorder = owned.context.records.recorder()?;
        for refusal in refusals {
            let destination = refusal.destination.map(|name| redact_start(&name, usize::MAX, &variables));
            recorder.add_refusal(
                (&sandbox.project, &sandbox.id),
                &refusal.counter,
                destination,
                refusal.count,
            );
        }
    }
    Some(())
}

/// For a VM that is about to stop. Its guest's memory has the only copy of the results that no call has carried out.
pub(super) async fn collect_results<M: MachineProvider>(owned: &Owned<M>, sandbox: &Sandbox) -> Option<()> {
    let agent = owned.vm.running().filter(|machine| !machine.has_exited())?.link().agent()?.clone();
    let recorder = owned.context.records.recorder()?.clone();
    CommandLog::new(recorder, sandbox.project.clone(), sandbox.id.clone(), &agent).collect_open(agent).await;
    Some(())
}

/// Does both, for a VM that is to be dropped without a capture.
pub(super) async fn settle<M: MachineProvider>(owned: &Owned<M>, sandbox: &mut Sandbox) {
    let measuring = start_measuring(owned);
    collect_results(owned, sandbox).await;
    add_usage(owned, sandbox, measuring).await;
}
