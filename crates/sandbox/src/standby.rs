//! Machines of hot templates that are restored, woken and stopped again before any sandbox needs them.
//!
//! A sandbox takes one together with its ID. Only warm memory is used, in which nothing of a user's has run.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_guest_protocol::control::Identity;
use aenv_sync::lock;
use aenv_types::{Egress, Id, Snapshot};
use anyhow::Result;

use crate::launch::Uplink;
use crate::machine::Machine;
use crate::node::Start;
use crate::{Node, PhaseTimer, warm};

/// Only one that has waited this long makes way. So many templates that take turns waste few restores.
const TENURE: Duration = Duration::from_secs(60);

struct Standby {
    manifest: Id,
    since: Instant,
    machine: Machine,
}

pub(crate) struct Standbys {
    most: usize,
    /// Oldest first.
    ready: Mutex<VecDeque<Standby>>,
    /// One for each start. The first stays until it is ready.
    due: Mutex<VecDeque<(Id, Snapshot)>>,
}

impl Standbys {
    pub(crate) fn new(most: usize) -> Self {
        Self { most, ready: Mutex::default(), due: Mutex::default() }
    }

    /// How many are ready, and how many are still to be made.
    pub(crate) fn count(&self) -> (usize, usize) {
        (lock(&self.ready).len(), lock(&self.due).len())
    }

    pub(crate) fn want_none(&self) {
        lock(&self.due).clear();
    }

    fn take(&self, manifest: &Id) -> Option<Machine> {
        let mut ready = lock(&self.ready);
        let index = ready.iter().position(|own| own.manifest == *manifest)?;
        ready.remove(index).map(|own| own.machine)
    }
}

impl Node {
    /// Asks for one more of the warm `manifest`, unless it would have no place.
    pub(crate) fn want_standby(&self, manifest: Id, warm: Snapshot) {
        let Standbys { most, ready, due } = &self.standbys;
        let (staying, size) =
            (lock(ready).iter().filter(|own| own.since.elapsed() < TENURE).count(), warm.shape.into());
        let mut due = lock(due);
        if staying + due.len() < *most {
            due.push_back((manifest, warm));
            self.spares.want(size);
        }
    }

    pub(crate) async fn take_standby(&self, manifest: &Id) -> Option<Machine> {
        loop {
            let machine = self.standbys.take(manifest)?;
            if !machine.vm.has_exited() {
                return Some(machine);
            }
            self.stop(machine).await;
        }
    }

    /// Makes a standby a sandbox's. A failure leaves nothing behind.
    pub(crate) async fn assign(
        &self,
        mut machine: Machine,
        identity: Identity,
        egress: &Egress,
        timer: &mut PhaseTimer,
    ) -> Result<Machine> {
        self.room.enter(&machine);
        machine.identity = identity;
        let assigning = async {
            machine.link.reassign(egress).await?;
            timer.end("network");
            machine.proceed().await
        };
        if let Err(error) = assigning.await {
            self.stop(machine).await;
            return Err(error);
        }
        timer.end("guest");
        Ok(machine)
    }

    /// Says whether one was due.
    pub(crate) async fn make_due_standby(&self) -> bool {
        let Some((manifest, warm)) = lock(&self.standbys.due).front().cloned() else { return false };
        match self.make_standby(warm).await {
            Ok(machine) => {
                lock(&self.standbys.ready).push_back(Standby { manifest, since: Instant::now(), machine })
            }
            Err(error) => tracing::warn!("cannot start a standby: {error:#}"),
        }
        lock(&self.standbys.due).pop_front();
        true
    }

    /// Also those whose memory may no longer be warm.
    pub(crate) async fn trim_standbys(&self, most: usize) {
        let oldest = || {
            let mut ready = lock(&self.standbys.ready);
            let is_surplus = ready.len() > most;
            ready.pop_front_if(|own| is_surplus || own.since.elapsed() > warm::LIFETIME)
        };
        while let Some(standby) = oldest() {
            self.stop(standby.machine).await;
        }
    }

    async fn make_standby(&self, warm: Snapshot) -> Result<Machine> {
        let uplink = Uplink::New(&Egress::default());
        let start = Start { id: &Id::random(), project: None, identity: warm::identity(&warm), uplink };
        let mut machine = self.restore(start, warm, &mut PhaseTimer::start()).await?;
        self.room.leave(&machine.id);
        match machine.stand_still().await {
            Ok(()) => Ok(machine),
            Err(error) => {
                self.stop(machine).await;
                Err(error)
            }
        }
    }
}
