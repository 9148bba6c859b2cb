//! The state that the agent's services share.

use std::sync::Arc;

use aenv_guest_protocol::control::Identity;
use tokio::sync::watch;

use crate::container::Containers;
use crate::disk::Disk;
use crate::journal::Journal;
use crate::oom::OomKills;
use crate::process::{Reaper, ResultLog};
use crate::setup::CurrentSetup;

/// Every clone refers to the same state.
#[derive(Clone)]
pub(crate) struct Agent {
    /// The default user, directory and variables that the host sent last.
    pub(crate) identity: watch::Sender<Identity>,
    pub(crate) setup: CurrentSetup,
    pub(crate) disk: Disk,
    pub(crate) journal: Journal,
    pub(crate) oom_kills: OomKills,
    pub(crate) results: ResultLog,
    pub(crate) containers: Arc<Containers>,
}

impl Agent {
    pub(crate) fn new(reaper: Reaper) -> Self {
        let disk = Disk::default();
        let journal = Journal::default();
        let oom_kills = OomKills::new(journal.clone());
        let results = ResultLog::new(oom_kills.clone());
        let containers = Containers::new(disk.clone(), reaper, results.clone()).into();
        Self {
            identity: Default::default(),
            setup: Default::default(),
            disk,
            journal,
            oom_kills,
            results,
            containers,
        }
    }
}
