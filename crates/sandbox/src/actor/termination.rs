//! Ending a sandbox. Its VM ends even while the catalog cannot be written, and the task stays until that can.

use aenv_types::{Reason, Sandbox, Termination};
use tokio::time::timeout;

use super::Actor;
use crate::ending::verdict;
use crate::lifecycle::Request;
use crate::locks::Subject;
use crate::orders::KILL_TIMEOUT;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct PendingTermination {
    sandbox: Sandbox,
    ending: Termination,
    /// Its volumes have failed it, so its captures may be damaged.
    has_met_a_fault: bool,
    /// A client waits for it to be gone, and that must not depend on the store or on free space.
    is_killed: bool,
}

impl Actor {
    /// This works in any state, even on a sandbox that cannot be adopted.
    pub(super) async fn kill(&mut self) -> Result<Sandbox> {
        if let Some(termination) = &mut self.termination {
            termination.is_killed = true;
            let sandbox = termination.sandbox.clone();
            return self.finish_termination().await.map(|()| sandbox);
        }
        let sandbox = match timeout(KILL_TIMEOUT, self.claim()).await {
            Ok(Ok(sandbox)) => sandbox,
            Ok(Err(error)) if !error.is_failure() => return Err(error),
            _ => {
                let claimed = self.context.catalog.claim_sandbox(&self.id).await;
                claimed.map_err(|error| Error::about(&self.id, error))?
            }
        };
        self.end(sandbox.clone(), Request::Kill).await.map(|()| sandbox)
    }

    pub(super) async fn end(&mut self, sandbox: Sandbox, cause: Request) -> Result<()> {
        let exit = match &self.machine {
            Some(machine) if machine.vm.has_exited() => Some(machine.vm.exited().await),
            _ => None,
        };
        let is_killed = matches!(cause, Request::Kill);
        let harm = self.harm().await.or(sandbox.fault.clone());
        let has_met_a_fault = harm.is_some();
        let ending = verdict(if is_killed { Reason::Killed } else { Reason::Timeout }, exit, harm);
        self.termination
            .get_or_insert(PendingTermination { sandbox, ending, has_met_a_fault, is_killed })
            .is_killed = is_killed;
        self.finish_termination().await
    }

    /// For one that was found without its VM or its capture.
    pub(super) async fn lose(&mut self, sandbox: Sandbox, cause: String) {
        let ending = verdict(Reason::Lost, None, Some(cause));
        let has_met_a_fault = sandbox.fault.is_some();
        self.termination = Some(PendingTermination { sandbox, ending, has_met_a_fault, is_killed: false });
        if let Err(error) = self.finish_termination().await {
            tracing::error!("{error}");
        }
    }

    pub(super) async fn finish_termination(&mut self) -> Result<()> {
        self.remember(None);
        self.is_unsure = false;
        // First, so that a client whose connection breaks finds the reason.
        let mut recorded = self.record_termination().await;
        if self.remove_vm().await && recorded.is_err() {
            // The disk may have been full until now.
            recorded = self.record_termination().await;
        }
        match recorded {
            Ok(()) => self.termination = None,
            Err(error @ Error::Elsewhere(_)) => {
                self.termination = None;
                // An attempt that seemed to fail may have taken effect.
                self.context.catalog.ended(&self.id).await?.ok_or(error)?;
            }
            Err(error) => {
                let message = format!("sandbox {} has ended, but that is not recorded yet: {error}", self.id);
                return Err(Error::Unavailable(message));
            }
        }
        Ok(())
    }

    /// What a caller hears once the sandbox has ended.
    pub(super) async fn missing(&self) -> Error {
        match &self.termination {
            Some(termination) => Error::Ended(self.id.clone(), termination.ending.reason),
            None => self.context.missing(&self.id).await,
        }
    }

    async fn record_termination(&mut self) -> Result<()> {
        let Some(PendingTermination { sandbox, ending, has_met_a_fault, is_killed }) = &mut self.termination
        else {
            return Ok(());
        };
        if ending.reason == Reason::Lost && ending.last_snapshot.is_none() {
            let rescue = self.context.last_snapshot(sandbox, *has_met_a_fault && !*is_killed);
            ending.last_snapshot = Some(match is_killed {
                true => match timeout(KILL_TIMEOUT, rescue).await {
                    Ok(Ok(snapshot)) => snapshot,
                    _ => sandbox.settings.template.clone(),
                },
                false => rescue.await?,
            });
        }
        self.context.record_ending(sandbox, ending.clone()).await
    }

    /// Says whether there was any.
    async fn remove_vm(&mut self) -> bool {
        self.evicted = None;
        let (node, id, machine) = (self.context.node.clone(), self.id.clone(), self.machine.take());
        if machine.is_none() && !self.is_wrecked && !node.directory(&id).exists() {
            return false;
        }
        // A VMM cannot die while it waits for its memory, so this may go on in the background.
        let removal = tokio::spawn(async move {
            let _lock = node.locks.try_lock(Subject::Machine(&id));
            match machine {
                Some(machine) => node.stop(machine).await,
                None => node.release(&id).await,
            }
        });
        let _ = timeout(KILL_TIMEOUT, removal).await;
        true
    }
}
