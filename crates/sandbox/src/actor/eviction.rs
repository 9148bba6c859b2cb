//! A sandbox's part in an [eviction](crate::eviction). It sleeps, and if it had work it wakes again by itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_types::{Sandbox, State};
use tokio::time::{sleep_until, timeout};

use super::{Actor, Context, WAKE_AGAIN_AFTER};
use crate::Error;
use crate::lifecycle::Request;
use crate::link::Link;

/// A guest that is slow to say whether it has work is taken to have some.
const ACTIVITY_TIMEOUT: Duration = Duration::from_secs(2);
/// Then its calls break, and it sleeps until the next.
const MAX_FAILED_WAKES: u32 = 60;

pub(super) struct Evicted {
    pub(super) link: Arc<Link>,
    /// It was computing or in a call, and not just waiting for a timer.
    is_busy: bool,
    failed_wakes: u32,
    not_before: Instant,
}

impl Actor {
    pub(super) async fn eviction_requested(&self) -> Option<bool> {
        Some(self.machine.as_ref().filter(|_| !self.is_wrecked)?.eviction.requested().await)
    }

    pub(super) async fn evict(&mut self, is_busy: bool) {
        let Some(machine) = &self.machine else { return };
        let link = machine.link.clone();
        let is_busy = is_busy || link.agent.calls().quiet_for().is_none();
        let has_work = is_busy
            || !matches!(timeout(ACTIVITY_TIMEOUT, link.agent.activity()).await, Ok(Ok(it)) if !it.is_working);
        match (self.apply(Request::Sleep).await, &mut self.machine) {
            (Ok(_), _) if has_work => {
                tracing::warn!("memory is short: sandbox {} sleeps until there is room", self.id);
                link.prolong_connections();
                self.evicted = Some(Evicted { link, is_busy, failed_wakes: 0, not_before: Instant::now() });
            }
            (Ok(_), _) => tracing::warn!("memory is short: sandbox {} sleeps until its next call", self.id),
            (Err(error), Some(machine)) => {
                machine.hold_back(&error).await;
                machine.eviction.allow();
            }
            (Err(_), None) => {}
        }
    }

    pub(super) async fn until_evicted_fits(&self) -> Option<()> {
        let evicted = self.evicted.as_ref()?;
        sleep_until(evicted.not_before.into()).await;
        let Context { node, retired, .. } = &*self.context;
        if evicted.is_busy || retired.run_until_cancelled(node.room.wait_for_room(false)).await.is_none() {
            // After a reload its calls wait too, in the new process, until this one has woken it and let go.
            node.room.wait_for_room(true).await;
        }
        Some(())
    }

    pub(super) async fn wake_evicted(&mut self) {
        let (Err(error), Some(evicted)) = (self.apply(Request::Unpark).await, &mut self.evicted) else {
            return;
        };
        evicted.not_before = Instant::now() + WAKE_AGAIN_AFTER;
        if !matches!(error, Error::Full | Error::StoreAway(_) | Error::Unavailable(_)) {
            tracing::error!("sandbox {} did not wake: {error}", self.id);
            evicted.failed_wakes += 1;
        }
        self.evicted.take_if(|evicted| evicted.failed_wakes >= MAX_FAILED_WAKES);
    }

    /// Once it runs, its machine has the link. Once it is paused or gone, dropping the link breaks its calls.
    pub(super) fn forget_evicted_unless_asleep(&mut self) {
        if !matches!(self.record, Some(Sandbox { state: State::Asleep { .. }, .. })) {
            self.evicted = None;
        }
    }
}
