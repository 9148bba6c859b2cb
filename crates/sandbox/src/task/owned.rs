//! A sandbox as its task holds it. This keeps the record, the VM and the catalog in agreement, through failed writes,
//! crashes and changes of owner.

use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::record::{Event, EventKind};
use aenv_catalog::LifecycleKind;
use aenv_machine::{Adoption, LinkHandle, MachineHandle};
use aenv_types::{GcRoot, ManifestId, NodeId, Reason, Sandbox, SandboxId, State};
use tokio::time::{Instant, sleep, sleep_until};

use super::context::{Context, Ownership};
use super::termination::PendingTermination;
use super::vm::Vm;
use crate::error::{Error, Result};
use crate::lifecycle::{Action, Input, decide};
use crate::machines::MachineProvider;
use crate::records::RootChange;
use crate::registry::Registry;
use crate::unrecorded::Note;

const MAX_HISTORY: usize = 32;
const MAX_FALLBACKS: usize = 8;
/// How long after the catalog or the store has failed it is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Owned<M: MachineProvider> {
    pub(super) context: Arc<Context<M>>,
    registry: Arc<Registry>,
    pub(super) id: SandboxId,
    /// The catalog's row, while it is this node's. Only this task writes it.
    record: Option<Sandbox>,
    /// The last write failed, and may have taken effect all the same.
    is_unconfirmed: bool,
    /// The GC root that this task is sure to have stored last.
    stored_root: Option<GcRoot>,
    termination: Option<PendingTermination>,
    /// When the catalog is next given what it has failed to take.
    retry_at: Instant,
    pub(super) vm: Vm<M>,
}

impl<M: MachineProvider> Owned<M> {
    pub(super) fn new(context: Arc<Context<M>>, registry: Arc<Registry>, id: SandboxId) -> Self {
        // A task that has panicked may have published a record.
        registry.publish(&id, None);
        Self {
            vm: Vm::new(context.machines.clone(), id.clone()),
            context,
            registry,
            id,
            record: None,
            is_unconfirmed: false,
            stored_root: None,
            termination: None,
            retry_at: Instant::now(),
        }
    }

    pub(super) fn record(&self) -> Option<&Sandbox> {
        self.record.as_ref()
    }

    /// The catalog gets a change that is made here with the next write.
    pub(super) fn record_mut(&mut self) -> Option<&mut Sandbox> {
        self.record.as_mut()
    }

    /// This claims nothing, so the record may be of a sandbox that has no owner.
    pub(super) async fn load(&mut self) -> Result<Sandbox> {
        if self.termination.is_some() {
            return Err(self.missing().await);
        }
        if let Some(sandbox) = &self.record {
            return Ok(sandbox.clone());
        }
        let records = self.context.records.clone();
        let note = records.note(&self.id);
        let row = records.get(&self.id).await?;
        match (row, note) {
            (Some(row), note) if row.node.as_ref() == Some(records.node()) => self.take_over(row, note).await,
            (row, _) => {
                // A note says nothing about a sandbox that this node no longer owns.
                self.set_note(None);
                match row {
                    Some(row) if row.node.is_none() => Ok(row),
                    Some(_) => Err(Error::Elsewhere(self.id.clone())),
                    None => Err(self.missing().await),
                }
            }
        }
    }

    /// Loads the record for a change, which only its owner may make.
    pub(super) async fn claim(&mut self) -> Result<Sandbox> {
        let mut sandbox = self.load().await?;
        if sandbox.node.is_none() {
            sandbox = self.context.records.claim(&self.id).await?;
            self.set_record(Some(sandbox.clone()));
        }
        Ok(sandbox)
    }

    /// For a resume. A paused sandbox of a cluster usually has no owner, and then this saves reading it first.
    pub(super) async fn claim_or_load(&mut self) -> Result<Sandbox> {
        let Context { records, ownership, .. } = &*self.context.clone();
        if *ownership == Ownership::WhileNeeded
            && self.record.is_none()
            && self.termination.is_none()
            && let Some(sandbox) = records.claim_if_unowned(&self.id).await?
        {
            self.set_note(None);
            self.set_record(Some(sandbox));
        }
        self.load().await
    }

    /// Takes over a sandbox that has no task: a paused one, or one that was left by another process or a dead node.
    async fn take_over(&mut self, row: Sandbox, note: Option<Note>) -> Result<Sandbox> {
        let Context { machines, records, ownership, .. } = &*self.context.clone();
        let may_be_inherited = *ownership == Ownership::WhileNeeded;
        let is_unconfirmed = note.is_some();
        let sandbox = match note {
            Some(Note::Ended(reason)) => return Err(self.found_gone(row, reason, None).await),
            Some(Note::Record(own)) => Sandbox { node: row.node, ..*own },
            None => row,
        };
        let loss = if matches!(sandbox.state, State::Running { .. }) {
            match machines.adopt(&sandbox).await? {
                Adoption::Done(machine) => {
                    self.vm.adopt(machine);
                    None
                }
                Adoption::Missing if may_be_inherited => {
                    Some("its node died, or was cut off from the catalog".into())
                }
                Adoption::Missing | Adoption::Exited => {
                    Some("its VM or its volumes ended while no server ran".into())
                }
                Adoption::Damaged(cause) => Some(format!("its VM could not be adopted: {cause}")),
            }
        } else if may_be_inherited || !records.is_durable(&sandbox.snapshot) {
            match records.manifest(&sandbox.snapshot).await {
                Err(error) if error.is_damage() => {
                    Some("its host failed before its pause was in the store".into())
                }
                manifest => manifest.map(|_| None)?,
            }
        } else {
            None
        };
        if loss.is_some() {
            return Err(self.found_gone(sandbox, Reason::Lost, loss).await);
        }
        self.is_unconfirmed = is_unconfirmed;
        self.set_record(Some(sandbox.clone()));
        Ok(sandbox)
    }

    /// Returns what its caller is told.
    async fn found_gone(&mut self, row: Sandbox, reason: Reason, cause: Option<String>) -> Error {
        let now = (self.context.now)();
        if let Ok((sandbox, Action::Terminate(reason))) = decide(Some(row), Input::Gone(reason), now) {
            self.termination =
                Some(PendingTermination::new(sandbox, reason, None, None, now).with_cause(cause));
        }
        if let Err(error) = self.finish_termination().await {
            tracing::error!("{error}");
        }
        self.missing().await
    }

    /// Adopts the VM if the record says that it runs here, and removes it if not.
    pub(super) async fn recover(&mut self) -> Result<()> {
        match self.load().await {
            Err(error) if error.is_failure() => {
                tracing::warn!("cannot take over sandbox {} yet: {error}", self.id);
                Err(error)
            }
            loaded => {
                if self.vm.running().is_none() {
                    self.vm.stop_kept().await;
                    self.context.machines.remove(&self.id).await;
                }
                if let Err(Error::NotFound(_)) = loaded {
                    self.context.records.undo_create(&self.id).await?;
                }
                loaded.map(drop)
            }
        }
    }

    /// `event` goes into the sandbox's history, and into its record of commands and events.
    pub(super) async fn write(&mut self, mut sandbox: Sandbox, event: Option<Event>) -> Result<()> {
        let Context { records, now, .. } = &*self.context.clone();
        if let Some(machine) = self.vm.running() {
            sandbox.settings.egress.resolved = machine.link().resolved().await;
        }
        sandbox.history.extend(event.as_ref().map(|event| (now(), event.message.clone())));
        sandbox.history.drain(..sandbox.history.len().saturating_sub(MAX_HISTORY));
        let is_new = sandbox.node.replace(records.node().clone()).is_none();
        let change =
            self.record.as_ref().and_then(|old| change_between(old.state, sandbox.state, event.as_ref()));
        if change == Some(LifecycleKind::Resumed) {
            sandbox.resumed_at = Some(now());
        }
        let root = sandbox.root();
        let is_covered = |old: &Sandbox| {
            old.state.is_paused() && root.manifests.iter().all(|it| old.root().manifests.contains(it))
        };
        let root_change = match self.stored_root.take() {
            _ if is_new => RootChange::New,
            Some(stored) if stored == root => RootChange::None,
            _ if change == Some(LifecycleKind::Resumed)
                && !self.is_unconfirmed
                && self.record.iter().any(is_covered) =>
            {
                RootChange::NoNewManifest
            }
            _ => RootChange::Any,
        };
        let written = records.write(&sandbox, root_change, change).await;
        match &written {
            Ok(()) => {
                self.stored_root = (root_change != RootChange::NoNewManifest).then_some(root);
                if std::mem::take(&mut self.is_unconfirmed) {
                    self.set_note(None);
                }
                if let (Some(recorder), Some(event)) = (records.recorder(), event) {
                    recorder.add_event((&sandbox.project, &sandbox.id), &event);
                }
                self.set_record(Some(sandbox));
            }
            Err(Error::Elsewhere(_)) => self.disown().await,
            // The catalog may now have either record. Until it takes this task's, that one is kept on disk.
            Err(_) => {
                self.is_unconfirmed = true;
                self.retry_at = Instant::now() + RETRY_INTERVAL;
                self.set_note(self.record.clone().map(|own| Note::Record(own.into())));
            }
        }
        written
    }

    /// Writes the record as this task has it.
    pub(super) async fn rewrite(&mut self) -> Result<()> {
        match self.record.clone() {
            Some(sandbox) => self.write(sandbox, None).await,
            None => Ok(()),
        }
    }

    /// Changes the task's record, and not the catalog's.
    pub(super) fn set_record(&mut self, record: Option<Sandbox>) {
        let running = record.as_ref().filter(|sandbox| matches!(sandbox.state, State::Running { .. }));
        if let (Some(sandbox), Some(agent)) = (running, self.vm.agent()) {
            sandbox.settings.service_env.values().for_each(|env| agent.commands().add_variables(env));
        }
        self.registry.publish(&self.id, running.cloned());
        // Another node may write the root from now on.
        self.stored_root.take_if(|_| record.is_none());
        self.record = record;
    }

    /// Adds `manifest`, and forgets the fallbacks that a later, durable one has made needless.
    pub(super) fn add_fallback(&self, Sandbox { fallbacks, .. }: &mut Sandbox, manifest: &ManifestId) {
        let durable = fallbacks.iter().rposition(|earlier| self.context.records.is_durable(earlier));
        fallbacks.drain(..durable.unwrap_or(0));
        if fallbacks.len() == MAX_FALLBACKS {
            fallbacks.remove(1);
        }
        fallbacks.push(manifest.clone());
    }

    /// Makes the catalog and this task agree. The catalog says whose the sandbox is, and its owner says all else.
    pub(super) async fn reconcile(&mut self) -> Result<()> {
        let Some(own) = self.record.clone() else { return Ok(()) };
        match self.context.records.get(&self.id).await?.filter(|row| row.node == own.node) {
            Some(row) if row != own => self.rewrite().await?,
            Some(_) => {}
            None => self.disown().await,
        }
        Ok(())
    }

    async fn disown(&mut self) {
        self.set_note(None);
        self.set_record(None);
        self.is_unconfirmed = false;
        if self.vm.running().is_some() {
            tracing::warn!("ending the VM of {}, which the cluster has taken for lost", self.id);
        }
        self.vm.stop().await;
    }

    /// Whether the task has a sandbox that it will release once that is in the store.
    pub(super) fn is_releasing(&self) -> bool {
        self.context.ownership == Ownership::WhileNeeded
            && self.vm.running().is_none()
            && self.record.is_some()
            && self.is_settled()
    }

    pub(super) async fn until_releasable(&self) -> Option<()> {
        self.is_releasing().then_some(())?;
        while self.context.records.flush(&self.id, Duration::MAX).await.is_err() {
            sleep(RETRY_INTERVAL).await;
        }
        Some(())
    }

    pub(super) async fn release(&mut self, target: Option<&NodeId>) -> Result<()> {
        if self.is_unconfirmed {
            self.rewrite().await?;
        }
        // Even after a failure the sandbox may be another node's. If it is not, the next reconciliation finds it.
        self.set_record(None);
        self.context.records.release(&self.id, target).await
    }

    /// The VM ends even while the catalog cannot be written, and the task then stays until it can.
    pub(super) async fn terminate(&mut self, sandbox: Sandbox, asked: Reason) -> Result<()> {
        // A kill that cuts a termination short does not change its reason.
        if self.termination.is_none() {
            let (exit, fault) = (self.vm.exit().await, self.vm.fault().await);
            self.termination =
                Some(PendingTermination::new(sandbox, asked, exit, fault, (self.context.now)()));
        }
        if let (Some(termination), Reason::Killed) = (&mut self.termination, asked) {
            termination.is_awaited = true;
        }
        self.finish_termination().await
    }

    /// The last record of a sandbox whose termination the catalog does not have yet.
    pub(super) fn terminating(&self) -> Option<&Sandbox> {
        self.termination.as_ref().map(|termination| &termination.sandbox)
    }

    async fn finish_termination(&mut self) -> Result<()> {
        self.set_record(None);
        self.is_unconfirmed = false;
        // The catalog comes first, so that a client whose connection breaks finds the reason.
        let mut recorded = self.record_termination().await;
        if self.vm.destroy().await && recorded.is_err() {
            // The disk may have been full until now.
            recorded = self.record_termination().await;
        }
        let id = &self.id;
        match recorded {
            // An attempt that seemed to fail may have taken effect.
            Err(elsewhere @ Error::Elsewhere(_)) => match self.missing().await {
                Error::Ended(..) => Ok(()),
                Error::NotFound(_) => Err(elsewhere),
                failure => Err(failure),
            },
            Err(error) => Err(Error::Unavailable(format!(
                "sandbox {id} has ended, but that is not recorded yet: {error}"
            ))),
            Ok(()) => Ok(()),
        }
    }

    async fn record_termination(&mut self) -> Result<()> {
        let Some(termination) = &mut self.termination else { return Err(Error::Elsewhere(self.id.clone())) };
        let recorded = termination.record(&*self.context.records).await;
        if let Ok(()) | Err(Error::Elsewhere(_)) = recorded {
            self.termination = None;
        }
        self.set_note(self.termination.as_ref().map(|pending| Note::Ended(pending.reason())));
        recorded
    }

    fn set_note(&self, note: Option<Note>) {
        if let Err(error) = self.context.records.set_note(&self.id, note) {
            tracing::warn!("cannot note on disk what the catalog lacks of sandbox {}: {error}", self.id);
        }
    }

    /// What a caller is told once the sandbox has ended.
    pub(super) async fn missing(&self) -> Error {
        match &self.termination {
            Some(termination) => Error::Ended(self.id.clone(), termination.reason()),
            None => self.context.records.missing(&self.id).await,
        }
    }

    /// Whether another task would find all that this one knows, in the catalog and on disk.
    pub(super) fn is_settled(&self) -> bool {
        (!self.is_unconfirmed || self.vm.running().is_some())
            && self.termination.is_none()
            && !self.vm.is_evicted()
            && !self.vm.is_kept()
    }

    pub(super) async fn until_retry(&self) -> Option<()> {
        (self.is_unconfirmed || self.termination.is_some()).then_some(())?;
        sleep_until(self.retry_at).await;
        Some(())
    }

    /// Gives the catalog what it has failed to take.
    pub(super) async fn retry(&mut self) {
        if self.termination.is_some() {
            let _ = self.finish_termination().await;
        } else if self.record.is_some() {
            let _ = self.rewrite().await;
        } else {
            // A create has failed to write its record. If the record is there all the same, loading it ends it.
            let settled = match self.load().await {
                Err(Error::NotFound(_)) => self.context.records.undo_create(&self.id).await,
                loaded => loaded.map(drop),
            };
            self.is_unconfirmed = settled.is_err_and(|error| error.is_failure());
        }
        self.retry_at = Instant::now() + RETRY_INTERVAL;
    }

    /// Leaves the VM running, and forgets all but a termination. The next command finds the rest out again.
    pub(super) fn reset(&mut self) {
        self.vm.leave();
        let fresh = Self::new(self.context.clone(), self.registry.clone(), self.id.clone());
        *self = Self { termination: self.termination.take(), ..fresh };
    }

    /// The next server finds a termination that is still pending on disk.
    pub(super) fn give_up(&mut self) {
        self.termination = None;
        self.reset();
    }
}

/// What a write is to the sandbox's user, who sees nothing of sleeping and moving.
fn change_between(old: State, new: State, event: Option<&Event>) -> Option<LifecycleKind> {
    match (old.is_paused(), new.is_paused(), event.map(|event| &event.kind)) {
        (false, true, _) => Some(LifecycleKind::Paused),
        (true, false, _) => Some(LifecycleKind::Resumed),
        (.., Some(EventKind::Captured)) => Some(LifecycleKind::Checkpointed),
        (.., Some(EventKind::NetworkChanged)) => Some(LifecycleKind::Updated),
        (false, false, None) => (old != new).then_some(LifecycleKind::Updated),
        _ => None,
    }
}
