//! The state that the agent's services share.

use std::sync::Arc;

use aenv_guest_protocol::control::Identity;
use tokio::sync::watch;

use crate::container::Containers;
use crate::disk::Disk;
use crate::journal::Journal;
use crate::process::Reaper;

/// Every clone refers to the same state.
#[derive(Clone)]
pub(crate) struct Agent {
    /// The default user, directory and variables that the host sent last.
    pub(crate) identity: watch::Sender<Identity>,
    pub(crate) disk: Disk,
    pub(crate) journal: Journal,
    pub(crate) containers: Arc<Containers>,
}

impl Agent {
    pub(crate) fn new(reaper: Reaper) -> Self {
        let disk = Disk::default();
        let containers = Containers::new(disk.clone(), reaper).into();
        Self { identity: Default::default(), disk, journal: Journal::default(), containers }
    }
}
