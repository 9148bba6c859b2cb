//! Whose turn it is to start a VM. Starting more at once than the CPUs can serve only makes every start slow.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_sync::FairSemaphore;
use aenv_types::Project;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::Result;
use crate::room::Room;

/// A start that takes longer is waiting for its guest or for the store, so it goes on without holding others up.
const MAX_TURN: Duration = Duration::from_secs(2);
/// How long a start that someone waits for waits for memory.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct Starts {
    /// The server's own starts, which only fill its caches, count as one more project.
    turns: FairSemaphore<Option<Project>>,
    room: Arc<Room>,
}

impl Starts {
    pub(crate) fn new(at_once: usize, room: Arc<Room>) -> Self {
        Self { turns: FairSemaphore::new(at_once), room }
    }

    /// Waits for a turn and for memory. The turn ends when the guard is dropped, if it has not lapsed before.
    pub(crate) async fn admit(&self, project: Option<&Project>) -> Result<DropGuard> {
        let began = Instant::now();
        let queued = self.room.enqueue();
        let turn = self.turns.acquire(&project.cloned()).await;
        let admission = queued.admit(began, project.map_or(Duration::ZERO, |_| MEMORY_TIMEOUT)).await?;
        let finished = CancellationToken::new();
        let guard = finished.clone().drop_guard();
        tokio::spawn(async move {
            let _ = tokio::time::timeout(MAX_TURN, finished.cancelled()).await;
            drop((admission, turn));
        });
        Ok(guard)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_start_that_never_ends_does_not_keep_its_turn() {
        let starts = Starts::new(1, Arc::new(Room::new(None, crate::Locks::temporary()).unwrap()));
        let _stuck = starts.admit(Some(&Project::default())).await.unwrap();
        starts.admit(Some(&Project::default())).await.unwrap();
    }
}
