//! Work on the store as a whole: collecting it, checking it, and rebuilding the catalog from it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Restoring, Sandbox, Template};
use aenv_image::Converter;
use aenv_store::{Collected, Findings, Holder, Id, Root};
use jiff::Timestamp;
use serde::Serialize;
use tokio::sync::{Mutex, mpsc, watch};

use crate::{Result, Templates, blocking};

const BATCH: u32 = 500;
/// How long uploads may fail before a job that needs them gives up.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default, Serialize)]
pub struct Reindexed {
    pub templates: u64,
    pub sandboxes: u64,
    /// Roots that could not be read. `check` names them.
    pub damaged: u64,
}

#[derive(Clone)]
pub struct Upkeep {
    templates: Templates,
    converter: Converter,
    /// Each job reads everything, so they take turns.
    turn: Arc<Mutex<()>>,
    stored_bytes: watch::Sender<Option<u64>>,
}

impl Upkeep {
    /// Longer than any create, pull or upload.
    pub const GRACE: Duration = Duration::from_secs(3600);

    pub fn new(templates: Templates, converter: Converter) -> Self {
        Self { templates, converter, turn: Arc::default(), stored_bytes: watch::Sender::default() }
    }

    /// As of this server's last collection, since only a listing of the whole store can tell.
    pub fn stored_bytes(&self) -> Option<u64> {
        *self.stored_bytes.borrow()
    }

    pub async fn collect_every(self, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            // A little early, so that a node's own last run never stands in its way.
            let is_ours =
                self.templates.catalog.take_chore("collect", interval.mul_f32(0.9), Timestamp::now());
            if matches!(is_ours.await, Ok(false)) {
                continue;
            }
            match self.collect(Self::GRACE).await {
                Ok(Collected { kept, deleted, .. }) => {
                    tracing::info!("the store keeps {kept} objects; {deleted} were deleted")
                }
                Err(error) => tracing::error!("garbage collection failed: {error}"),
            }
        }
    }

    /// Deletes templates and snapshots from which no sandbox has been created for `time`.
    pub async fn expire_unused(self, time: Duration) {
        loop {
            tokio::time::sleep((time / 4).min(Self::GRACE)).await;
            if let Err(error) =
                self.expire(Timestamp::now().checked_sub(time).unwrap_or(Timestamp::MIN)).await
            {
                tracing::error!("cannot delete unused templates: {error}");
            }
        }
    }

    pub async fn collect(&self, grace: Duration) -> Result<Collected> {
        let turn = self.turn.clone().lock_owned().await;
        // A full store takes no uploads, and only a collection can change that.
        if let Err(error) = self.templates.store.flush(UPLOAD_PATIENCE).await {
            tracing::warn!("the collection goes on without waiting: {error}");
        }
        let (Templates { catalog, store, .. }, (sender, mut held)) =
            (self.templates.clone(), mpsc::channel(BATCH as usize));
        // What the catalog names stays, even if its root has been lost, or a dead node's late upload has replaced it.
        tokio::spawn(async move {
            if let Err(error) = send_held(&catalog, &sender).await {
                let _ = sender.send(Err(io::Error::other(error))).await;
            }
        });
        let held = std::iter::from_fn(move || held.blocking_recv());
        let collected = blocking(move || (store.collect(grace, held), turn).0).await?;
        self.stored_bytes.send_replace(Some(collected.kept_bytes));
        Ok(collected)
    }

    pub async fn check(&self, read_all: bool) -> Result<Findings> {
        let (turn, store, reader) =
            (self.take_turn().await?, self.templates.store.clone(), self.converter.reader()?);
        blocking(move || (store.check(&reader, read_all), turn).0).await
    }

    /// Adds to the catalog the templates, snapshots and paused sandboxes that only the store has.
    pub async fn reindex(&self) -> Result<Reindexed> {
        let (_turn, store) = (self.take_turn().await?, self.templates.store.clone());
        let (sender, mut roots) = mpsc::channel(BATCH as usize);
        let reading =
            blocking(move || store.each_root(|_, root| sender.blocking_send(root).map_err(io::Error::other)));
        let writing = async move {
            let (mut counts, mut batch) = (Reindexed::default(), Vec::new());
            let mut templates = self.templates.catalog.restore_templates();
            while roots.recv_many(&mut batch, BATCH as usize).await > 0 {
                self.restore(std::mem::take(&mut batch), &mut templates, &mut counts).await?;
            }
            Ok(Reindexed { templates: templates.finish().await?, ..counts })
        };
        tokio::try_join!(writing, reading).map(|(counts, ())| counts)
    }

    async fn restore(
        &self,
        roots: Vec<io::Result<Root>>,
        templates: &mut Restoring<'_>,
        counts: &mut Reindexed,
    ) -> Result<()> {
        let catalog = &self.templates.catalog;
        for root in roots {
            match root.map(|root| root.holder) {
                Ok(Holder::Template(record)) if let Ok(template) = Template::from_root(record.clone()) => {
                    templates.add(template).await?
                }
                Ok(Holder::PausedSandbox(record))
                    if let Ok(sandbox) = serde_json::from_value::<Sandbox>(record.clone()) =>
                {
                    counts.sandboxes += u64::from(catalog.restore_sandbox(&sandbox).await?);
                }
                Ok(
                    Holder::RunningSandbox { .. }
                    | Holder::Blank
                    | Holder::Build { .. }
                    | Holder::Ended { .. },
                ) => {}
                Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error.into()),
                _ => counts.damaged += 1,
            }
        }
        Ok(())
    }

    async fn expire(&self, before: Timestamp) -> Result<()> {
        loop {
            let unused = self.templates.catalog.templates_unused_since(before).await?;
            if unused.is_empty() {
                return Ok(());
            }
            for template in unused {
                tracing::info!("deleting the unused template {}", template.id);
                self.templates.of(&template.project).remove(template).await?;
            }
        }
    }

    /// The store then has all of this server's roots.
    async fn take_turn(&self) -> Result<tokio::sync::OwnedMutexGuard<()>> {
        let (turn, store) = (self.turn.clone().lock_owned().await, &self.templates.store);
        Ok(store.flush(UPLOAD_PATIENCE).await.map(|()| turn)?)
    }
}

async fn send_held(
    catalog: &aenv_catalog::Catalog,
    sender: &mpsc::Sender<io::Result<Id>>,
) -> aenv_catalog::Result<()> {
    let hold = async |manifests: Vec<Id>| {
        for manifest in manifests {
            let _ = sender.send(Ok(manifest)).await;
        }
    };
    let mut after = String::new();
    while let page @ [.., last] = &catalog.sandboxes_after(&after).await?[..] {
        after = last.id.to_string();
        let fallbacks = page.iter().filter(|it| it.node.is_some()).flat_map(|it| it.fallbacks.clone());
        hold(page.iter().flat_map(|sandbox| sandbox.root().manifests).chain(fallbacks).collect()).await;
    }
    after.clear();
    while let page @ [.., (last, _)] = &catalog.template_manifests(&after).await?[..] {
        after = last.clone();
        hold(page.iter().map(|(_, manifest)| manifest.clone()).collect()).await;
    }
    Ok(())
}
