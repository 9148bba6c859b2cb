//! VMMs that are started, each in a namespace with the default rules, before any sandbox needs them.
//!
//! Each start asks for more of its size, and a node that has been idle for a while keeps none.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_sync::lock;
use aenv_types::{Egress, Id};
use aenv_vmm::{Size, Vm};
use anyhow::Context;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::link::Link;
use crate::locks::{Lock, Subject};
use crate::{Error, Node, PhaseTimer, Result};

const LIFETIME: Duration = Duration::from_secs(3600);
/// A new sandbox's first command should not share a CPU with the making of its successor.
const HEAD_START: Duration = Duration::from_millis(100);

pub(crate) struct Spare {
    pub(crate) id: Id,
    pub(crate) vm: Vm,
    pub(crate) link: Arc<Link>,
    pub(crate) lock: Lock,
    size: Size,
}

pub struct SpareCount {
    pub vmms: usize,
    pub standbys: usize,
    pub standbys_due: usize,
    /// Of each kind.
    pub most: usize,
}

pub(crate) struct Spares {
    most: usize,
    /// Oldest first.
    ready: Mutex<VecDeque<Spare>>,
    /// That of the latest start.
    wanted: Mutex<Option<Size>>,
    asked: Notify,
    making: tokio::sync::Mutex<()>,
}

impl Spares {
    pub(crate) fn new(most: usize) -> Self {
        let (ready, wanted, asked, making) = Default::default();
        Self { most, ready, wanted, asked, making }
    }

    pub(crate) fn take(&self, size: Size) -> Option<Spare> {
        let mut ready = lock(&self.ready);
        ready.iter().position(|spare| spare.size == size).and_then(|index| ready.remove(index))
    }

    pub(crate) fn want(&self, size: Size) {
        *lock(&self.wanted) = Some(size);
        self.asked.notify_one();
    }

    /// The size of the next to make. Those of other sizes stay, but for one if the wanted size has none.
    fn lacking(&self) -> Option<Size> {
        let (size, ready) = ((*lock(&self.wanted))?, lock(&self.ready));
        let has_none = self.most > 0 && ready.iter().all(|spare| spare.size != size);
        (ready.len() < self.most || has_none).then_some(size)
    }
}

impl Node {
    pub fn count_spares(&self) -> SpareCount {
        let ((standbys, standbys_due), vmms) = (self.standbys.count(), lock(&self.spares.ready).len());
        SpareCount { vmms, standbys, standbys_due, most: self.spares.most }
    }

    /// Standbys too. There are none again until after the next start.
    pub async fn drop_spares(&self) {
        self.drop_ready_spares().await;
        let _none_is_being_made = self.spares.making.lock().await;
        self.drop_ready_spares().await;
    }

    /// This does not wait for one that is being made, which may itself be waiting for the store.
    pub(crate) async fn drop_ready_spares(&self) {
        *lock(&self.spares.wanted) = None;
        self.standbys.want_none();
        self.trim_spares(0).await;
        self.trim_standbys(0).await;
    }

    /// Returns once `closing` is cancelled, and has then dropped them all.
    pub(crate) async fn keep_spares(self: Arc<Self>, closing: CancellationToken) {
        let asked = || tokio::time::timeout(LIFETIME, self.spares.asked.notified());
        while let Some(asked) = closing.run_until_cancelled(asked()).await {
            if asked.is_err() {
                self.drop_spares().await;
            }
            tokio::time::sleep(HEAD_START).await;
            let _making = self.spares.making.lock().await;
            // First, because each uses up a spare.
            while !self.room.is_tight() && self.make_due_standby().await {}
            self.trim_standbys(self.spares.most).await;
            while !self.room.is_tight()
                && let Some(size) = self.spares.lacking()
            {
                match self.make_spare(size).await {
                    Ok(spare) => lock(&self.spares.ready).push_back(spare),
                    Err(Error::Full) => break,
                    Err(error) => {
                        tracing::warn!("cannot start a spare VMM: {error:#}");
                        break;
                    }
                }
                self.trim_spares(self.spares.most).await;
            }
        }
        self.drop_ready_spares().await;
    }

    async fn make_spare(&self, size: Size) -> Result<Spare> {
        let _turn = self.starts.admit(None).await?;
        let id = Id::random();
        let lock = self.locks.try_lock(Subject::Machine(&id)).context("lock the VM")?;
        let vm = match self.spawn(&id, size, None, &mut PhaseTimer::start()) {
            Ok(vm) => vm,
            Err(error) => return Ok(self.abandon(&id, None, error).await?),
        };
        let rules = Egress::default();
        match tokio::join!(vm.settle(), self.connect(&vm, &rules)) {
            (Ok(()), Ok(link)) => Ok(Spare { id, vm, link, lock, size }),
            (Err(error), _) | (_, Err(error)) => Ok(self.abandon(&id, Some(vm), error).await?),
        }
    }

    async fn trim_spares(&self, most: usize) {
        let oldest = || Some(lock(&self.spares.ready)).filter(|ready| ready.len() > most)?.pop_front();
        while let Some(spare) = oldest() {
            spare.vm.kill().await;
            self.release(&spare.id).await;
        }
    }
}
