//! Why a sandbox ended. A failure of ours must never pass for its guest's, or for its user's wish.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aenv_storaged::{Fault, Harm};
use aenv_types::{Ended, Id, Reason, Sandbox, Termination};
use aenv_vmm::{Exit, Vm};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use crate::actor::Context;
use crate::orders::Order;
use crate::{Error, Node, Result, Sandboxes};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// For the volume server, which answers from its memory, or for its successor.
const TIMEOUT: Duration = Duration::from_secs(10);

/// `asked` holds if the VM still ran, and nothing had gone wrong.
pub(crate) fn verdict(asked: Reason, exit: Option<Exit>, harm: Option<String>) -> Termination {
    let (reason, detail) = match (harm, exit) {
        (Some(detail), _) | (None, Some(Exit::Failure(detail))) => (Reason::Lost, Some(detail)),
        (None, Some(Exit::GuestCrash(detail))) => (Reason::GuestCrash, Some(detail)),
        (None, Some(Exit::GuestOutOfMemory(detail))) => (Reason::GuestOutOfMemory, Some(detail)),
        (None, None) => (asked, None),
    };
    Termination { reason, at: Timestamp::now(), detail, last_snapshot: None }
}

pub(crate) fn in_words(reason: Reason) -> &'static str {
    match reason {
        Reason::Killed => "it was killed",
        Reason::Timeout => "its time ran out",
        Reason::GuestCrash => "its guest crashed or shut down",
        Reason::GuestOutOfMemory => "its guest ran out of memory",
        Reason::Lost => "it was lost to a failure of the infrastructure, not of its own",
    }
}

/// What a caller hears who asks for a sandbox that has no record.
pub(crate) fn missing(id: &Id, found: aenv_catalog::Result<Option<Ended>>) -> Error {
    match found {
        Ok(Some(ended)) => Error::Ended(id.clone(), ended.termination.reason),
        Ok(None) => Error::NotFound(id.to_string()),
        Err(error) => error.into(),
    }
}

impl Context {
    pub(crate) async fn record_ending(&self, sandbox: &Sandbox, ending: Termination) -> Result<()> {
        let (root, record) = ((&self.node.store, &sandbox.id, sandbox.root()), ending.clone());
        self.catalog
            .of(&sandbox.project)
            .without_root(root, self.catalog.end_sandbox(sandbox, record))
            .await
            .map_err(|error| Error::about(&sandbox.id, error))?;
        self.endings[ending.reason as usize].fetch_add(1, Relaxed);
        if let Some(detail) = ending.detail {
            tracing::warn!("sandbox {} has ended: {}: {detail}", sandbox.id, in_words(ending.reason));
        }
        Ok(())
    }

    pub(crate) async fn missing(&self, id: &Id) -> Error {
        missing(id, self.catalog.ended(id).await)
    }
}

impl Node {
    /// What has gone wrong with a machine's volumes, if anything has.
    pub(crate) async fn harm_to(&self, id: &Id) -> Option<String> {
        match timeout(TIMEOUT, self.volumes.faults()).await {
            Ok(Ok(mut faults)) => faults.remove(id).map(|fault| fault.cause),
            Ok(Err(error)) => Some(error.to_string()),
            Err(_) => Some("the volume server did not answer".into()),
        }
    }
}

impl Sandboxes {
    /// Since the server started.
    pub fn count_ended(&self, reason: Reason) -> u64 {
        self.context.endings[reason as usize].load(Relaxed)
    }

    /// Ends the VMs that their volumes have failed, so that none hangs or runs on with wrong data.
    pub(crate) async fn watch_volumes(self) {
        let mut known = HashMap::new();
        loop {
            if let Ok(faults) = self.context.node.volumes.faults().await {
                for (id, fault) in faults.iter().filter(|(id, fault)| known.get(*id) != Some(*fault)) {
                    tokio::spawn(self.clone().face(id.clone(), fault.clone()));
                }
                known = faults;
            }
            sleep(WATCH_INTERVAL).await;
        }
    }

    /// A read of what many share may have been another's. Then the guest still answers, and runs on with a mark.
    async fn face(self, id: Id, fault: Fault) {
        let is_dead = async || match self.order(&id, Order::NoteHarm).await {
            Ok(outcome) => async { outcome.agent?.health().await.err() }.await.is_some(),
            Err(_) => false,
        };
        // It may have been paused meanwhile, and even resumed.
        if (fault.harm == Harm::Fatal || is_dead().await)
            && self.context.node.volumes.faults().await.is_ok_and(|faults| faults.contains_key(&id))
            && let Err(error) = Vm::doom_in(&self.context.node.directory(&id))
        {
            tracing::error!("cannot end the VM of {id}: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_failure_outweighs_whatever_followed_it() {
        let (crash, harm) = (|| Some(Exit::GuestCrash("panic".into())), || Some("a read failed".to_owned()));
        assert_eq!(verdict(Reason::Killed, None, None).reason, Reason::Killed);
        assert_eq!(verdict(Reason::Killed, crash(), None).reason, Reason::GuestCrash);
        for ending in [verdict(Reason::Killed, None, harm()), verdict(Reason::Timeout, crash(), harm())] {
            assert_eq!((ending.reason, ending.detail), (Reason::Lost, harm()));
        }
    }
}
