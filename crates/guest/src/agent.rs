//! The state that the agent's services share.

use aenv_guest_protocol::control::Identity;
use tokio::sync::watch;

use crate::disk::Disk;
use crate::journal::Journal;

/// Every clone refers to the same state.
#[derive(Clone, Default)]
pub(crate) struct Agent {
    /// The default user, directory and variables that the host sent last.
    pub(crate) identity: watch::Sender<Identity>,
    pub(crate) disk: Disk,
    pub(crate) journal: Journal,
}
