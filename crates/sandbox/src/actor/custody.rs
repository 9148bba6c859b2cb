//! Whose sandbox it is. A node claims one to change it, and in a cluster lets go once it neither runs nor has anything
//! left to upload. So what is no node's is whole in the store, and can wake anywhere.

use std::time::{Duration, Instant};

use aenv_sync::lock;
use aenv_types::{Id, Sandbox, State};
use jiff::Timestamp;

use super::{Actor, SETTLE_INTERVAL};
use crate::adoption::Adoption;
use crate::lifecycle::Request;
use crate::{Error, Result};

const MAX_HISTORY: usize = 32;
const MAX_FALLBACKS: usize = 8;
const RELEASE_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// How long a sandbox that is to move stands still while uploads fail.
const MOVE_TIMEOUT: Duration = Duration::from_secs(10);

impl Actor {
    /// This claims nothing, so the record may be of one that is no node's.
    pub(super) async fn record(&mut self) -> Result<Sandbox> {
        if self.termination.is_some() {
            return Err(self.missing().await);
        }
        if let Some(sandbox) = &self.record {
            return Ok(sandbox.clone());
        }
        let catalog = &self.context.catalog;
        match catalog.sandbox(&self.id).await? {
            None => Err(self.missing().await),
            Some(sandbox) if sandbox.node.is_none() => Ok(sandbox),
            Some(sandbox) if sandbox.node.as_ref() == Some(catalog.node()) => self.take_charge(sandbox).await,
            Some(_) => Err(Error::Elsewhere(self.id.clone())),
        }
    }

    /// The record, for a change.
    pub(super) async fn claim(&mut self) -> Result<Sandbox> {
        match self.record().await? {
            sandbox if sandbox.node.is_some() => Ok(sandbox),
            _ => {
                let claimed = self.context.catalog.claim_sandbox(&self.id).await;
                let sandbox = claimed.map_err(|error| Error::about(&self.id, error))?;
                self.remember(Some(sandbox.clone()));
                Ok(sandbox)
            }
        }
    }

    /// Takes over a sandbox that has no task: a paused one, or one that was left by another process or a dead node.
    async fn take_charge(&mut self, row: Sandbox) -> Result<Sandbox> {
        let (node, is_shared) = (self.context.node.clone(), self.context.catalog.is_shared());
        let unconfirmed = node.unconfirmed(&self.id).map(|own| Sandbox { node: row.node.clone(), ..own });
        let sandbox = unconfirmed.clone().unwrap_or(row.clone());
        let cause = if matches!(sandbox.state, State::Running { .. }) {
            match node.adopt(&sandbox).await? {
                Adoption::Done(machine) => {
                    machine.eviction.allow();
                    self.machine = Some(*machine);
                    self.is_adopted = true;
                    self.is_unsure = unconfirmed.is_some();
                    None
                }
                Adoption::Gone if is_shared && !node.directory(&self.id).exists() => {
                    Some("its node died, or was cut off from the catalog".into())
                }
                Adoption::Gone => Some("its VM or its volumes ended while no server ran".into()),
                Adoption::Damaged(error) => Some(format!("its VM could not be adopted: {error:#}")),
            }
        } else if (is_shared || !node.store.is_durable(&row.snapshot))
            && !node.can_read(&row.snapshot).await?
        {
            Some("its host failed before its pause was in the store".into())
        } else {
            None
        };
        if let Some(cause) = cause {
            self.lose(row, cause).await;
            return Err(self.missing().await);
        }
        self.remember(Some(sandbox.clone()));
        Ok(sandbox)
    }

    /// Adopts the VM if the record says that it runs here, and removes it if not.
    pub(super) async fn recover(&mut self) -> Result<()> {
        match self.record().await {
            Err(error) if error.is_failure() => {
                tracing::warn!("cannot take over sandbox {} yet: {error}", self.id);
                Err(error)
            }
            outcome => {
                if self.machine.is_none() {
                    self.context.node.release(&self.id).await;
                }
                outcome.map(drop)
            }
        }
    }

    pub(super) async fn write(&mut self, mut sandbox: Sandbox, event: Option<&str>) -> Result<()> {
        if let Some(machine) = &self.machine {
            sandbox.settings.egress.resolved = machine.link.egress.resolved().await;
        }
        sandbox.history.extend(event.map(|event| (Timestamp::now(), event.into())));
        sandbox.history.drain(..sandbox.history.len().saturating_sub(MAX_HISTORY));
        let (catalog, root) = (&self.context.catalog, (&self.context.node.store, &self.id, sandbox.root()));
        let is_new = sandbox.node.replace(catalog.node().clone()).is_none();
        let write = async {
            if is_new { catalog.add_sandbox(&sandbox).await } else { catalog.update_sandbox(&sandbox).await }
        };
        let written = catalog.of(&sandbox.project).with_root(root, write).await;
        match written {
            Ok(()) => {
                if std::mem::take(&mut self.is_unsure) {
                    self.context.node.confirm(&self.id);
                }
                self.remember(Some(sandbox));
            }
            Err(aenv_catalog::Error::NotOwner) => self.disown().await,
            Err(_) => self.doubt(),
        }
        self.timer.end("catalog");
        written.map_err(|error| Error::about(&self.id, error))
    }

    /// After a write that failed, the catalog may have either record. Until it takes this task's, that is kept beside the VM.
    fn doubt(&mut self) {
        self.is_unsure = true;
        self.settle_at = Instant::now() + SETTLE_INTERVAL;
        if let (Some(sandbox), Some(_)) = (&self.record, &self.machine)
            && let Err(error) = self.context.node.keep_unconfirmed(sandbox)
        {
            tracing::warn!("cannot keep the record of sandbox {} beside its VM: {error}", self.id);
        }
    }

    /// For what is not worth failing a request over.
    pub(super) async fn rewrite(&mut self) {
        if let Some(sandbox) = self.record.clone()
            && let Err(error) = self.write(sandbox, None).await
        {
            tracing::error!("sandbox {}: {error}", self.id);
        }
    }

    pub(super) fn remember(&mut self, record: Option<Sandbox>) {
        self.publish(record.as_ref().filter(|sandbox| matches!(sandbox.state, State::Running { .. })));
        self.record = record;
    }

    pub(super) fn publish(&self, running: Option<&Sandbox>) {
        let running = running.cloned();
        lock(&self.context.inboxes).entry(self.id.clone()).and_modify(|inbox| inbox.running = running);
    }

    /// Adds `manifest`, and forgets what a durable one makes needless.
    pub(super) fn add_fallback(&self, Sandbox { fallbacks, .. }: &mut Sandbox, manifest: &Id) {
        let durable = fallbacks.iter().rposition(|earlier| self.context.node.store.is_durable(earlier));
        fallbacks.drain(..durable.unwrap_or(0));
        if fallbacks.len() == MAX_FALLBACKS {
            fallbacks.remove(1);
        }
        fallbacks.push(manifest.clone());
    }

    /// Makes the catalog and this task agree. The catalog says whose the sandbox is, and its owner all else.
    pub(super) async fn reconcile(&mut self) -> Result<()> {
        let (Some(own), catalog) = (self.record.clone(), &self.context.catalog) else { return Ok(()) };
        match catalog.sandbox(&self.id).await?.filter(|row| row.node == own.node) {
            Some(row) if row != own => self.write(own, None).await?,
            Some(_) => {}
            None => self.disown().await,
        }
        Ok(())
    }

    /// Whether it has a sandbox that it will let go of.
    pub(super) fn is_lingering(&self) -> bool {
        self.context.catalog.is_shared()
            && self.machine.is_none()
            && self.record.is_some()
            && self.is_settled()
    }

    pub(super) async fn until_releasable(&self) -> Option<()> {
        self.is_lingering().then_some(())?;
        while self.context.node.store.flush(Duration::MAX).await.is_err() {
            tokio::time::sleep(RELEASE_AGAIN_AFTER).await;
        }
        Some(())
    }

    pub(super) async fn release(&mut self, target: Option<&Id>) -> Result<()> {
        if let (true, Some(sandbox)) = (self.is_unsure, self.record.clone()) {
            return self.write(sandbox, None).await;
        }
        // Even after a failure it may be another's. If it is not, the next reconciliation finds it.
        self.remember(None);
        Ok(self.context.catalog.release_sandbox(&self.id, target).await?)
    }

    /// Leaves it asleep, and `target`'s to wake. Its callers wait meanwhile, and then look for it again.
    pub(super) async fn migrate(&mut self, target: &Id) -> Result<()> {
        let (store, unavailable) = (self.context.node.store.clone(), Error::Unavailable);
        if let Some(cause) = store.trouble() {
            return Err(unavailable(format!("nothing can move while uploads to the store fail ({cause})")));
        }
        self.claim().await?;
        self.apply(Request::Depart).await?;
        self.evicted = None;
        self.stop_spent().await;
        if let Err(error) = store.flush(MOVE_TIMEOUT).await {
            return self.apply(Request::Unpark).await.and(Err(unavailable(error.to_string())));
        }
        self.release(Some(target)).await
    }

    async fn disown(&mut self) {
        self.remember(None);
        self.is_unsure = false;
        if let Some(machine) = self.machine.take() {
            tracing::warn!("ending the VM of {}, which the cluster has taken for lost", self.id);
            self.context.node.stop(machine).await;
        }
    }
}
