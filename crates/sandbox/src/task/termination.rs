//! Why a sandbox ended, from when that is known until the catalog has it.

use aenv_types::{Reason, Sandbox, Termination};
use aenv_vmm::Exit;
use jiff::Timestamp;
use tokio::time::timeout;

use crate::error::Result;
use crate::queue::KILL_TIMEOUT;
use crate::records::RecordStore;

pub(super) struct PendingTermination {
    pub(super) sandbox: Sandbox,
    termination: Termination,
    /// The VM's disks or memory have failed it, so its captures may be damaged.
    has_met_a_fault: bool,
    /// A client waits for the sandbox to be gone, and that must not depend on the store or on free space.
    pub(super) is_awaited: bool,
}

impl PendingTermination {
    /// `asked` holds only if the VM still ran and nothing had gone wrong. A failure of ours must never pass for the
    /// guest's, or for the user's wish.
    pub(super) fn new(
        sandbox: Sandbox,
        asked: Reason,
        exit: Option<Exit>,
        fault: Option<String>,
        at: Timestamp,
    ) -> Self {
        let fault = fault.or(sandbox.fault.clone());
        let has_met_a_fault = fault.is_some();
        let (reason, detail) = match (fault, exit) {
            (Some(detail), _) | (None, Some(Exit::Failure(detail))) => (Reason::Lost, Some(detail)),
            (None, Some(Exit::GuestCrash(detail))) => (Reason::GuestCrash, Some(detail)),
            (None, Some(Exit::GuestOutOfMemory(detail))) => (Reason::GuestOutOfMemory, Some(detail)),
            (None, None) => (asked, None),
        };
        let termination = Termination { reason, at, detail, last_snapshot: None };
        Self { sandbox, termination, has_met_a_fault, is_awaited: false }
    }

    /// For a sandbox that was found without its VM or its capture, that says more than an earlier fault does.
    pub(super) fn with_cause(mut self, cause: Option<String>) -> Self {
        self.termination.detail = cause.or(self.termination.detail);
        self
    }

    pub(super) fn reason(&self) -> Reason {
        self.termination.reason
    }

    pub(super) async fn record(&mut self, records: &dyn RecordStore) -> Result<()> {
        let Self { sandbox, termination, has_met_a_fault, is_awaited } = self;
        if termination.reason == Reason::Lost && termination.last_snapshot.is_none() {
            let salvaging = records.last_snapshot(sandbox, *has_met_a_fault && !*is_awaited);
            termination.last_snapshot = Some(match is_awaited {
                true => match timeout(KILL_TIMEOUT, salvaging).await {
                    Ok(Ok(snapshot)) => snapshot,
                    _ => sandbox.settings.template.clone(),
                },
                false => salvaging.await?,
            });
        }
        records.terminate(sandbox, termination.clone()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::tests::running_sandbox;

    #[test]
    fn our_failure_outweighs_whatever_followed_it() {
        let crash = || Some(Exit::GuestCrash("panic".into()));
        let fault = || Some("a read failed".to_owned());
        let end = |asked, exit, fault| {
            PendingTermination::new(running_sandbox(), asked, exit, fault, Timestamp::UNIX_EPOCH).termination
        };
        assert_eq!(end(Reason::Killed, None, None).reason, Reason::Killed);
        assert_eq!(end(Reason::Killed, crash(), None).reason, Reason::GuestCrash);
        for termination in [end(Reason::Killed, None, fault()), end(Reason::Timeout, crash(), fault())] {
            assert_eq!((termination.reason, termination.detail), (Reason::Lost, fault()));
        }
    }
}
