//! Work on the store as a whole: collecting it, checking it, and rebuilding the catalog from it.

mod reindex;
mod roll_call;
mod roots;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_image::Converter;
use aenv_store::{Collected, Findings, Store, adoption};
use aenv_sync::blocking;
use aenv_template::{GC_GRACE, Logins, Templates};
use aenv_types::{ManifestId, Sandbox, Source};
use jiff::Timestamp;
use tokio::sync::{Mutex, mpsc, watch};

pub use self::reindex::{Forgotten, Reindexed};
use crate::Result;

/// How long uploads may keep failing before an operation that needs them fails.
pub(crate) const UPLOAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How late a snapshot may be deleted.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
const MAX_READ_AHEAD: usize = 500;
/// `aenv start --layer` names a local image with this prefix and a hash, and uploads it again if it is gone.
const LAYER_PREFIX: &str = "layer-";
const LAYER_HASH_LENGTH: usize = 48;
/// How long such a template is kept after its last use.
const LAYER_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone)]
pub struct Upkeep {
    catalog: Catalog,
    store: Store,
    templates: Templates,
    converter: Converter,
    logins: Logins,
    volumes: aenv_volume::Volumes,
    /// Each job reads the whole store, so only one runs at a time.
    turn: Arc<Mutex<()>>,
    stored_bytes: watch::Sender<Option<u64>>,
}

impl Upkeep {
    pub(crate) fn new(
        catalog: Catalog,
        store: Store,
        templates: Templates,
        converter: Converter,
        logins: Logins,
        volumes: aenv_volume::Volumes,
    ) -> Self {
        let stored_bytes = watch::Sender::default();
        Self { catalog, store, templates, converter, logins, volumes, turn: Arc::default(), stored_bytes }
    }

    /// The store's size at this server's last collection. Measuring it takes a listing of the whole store.
    pub fn stored_bytes(&self) -> Option<u64> {
        *self.stored_bytes.borrow()
    }

    pub async fn collect_every(self, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            // One node collects in each interval. The claim is a little shorter, so that this node's last one has lapsed.
            let is_ours = self.catalog.take_chore("collect", interval.mul_f32(0.9), Timestamp::now());
            if matches!(is_ours.await, Ok(false)) {
                if let Err(error) = self.logins.follow_cluster(ago(GC_GRACE)).await {
                    tracing::error!("cannot delete unused logins: {error}");
                }
                continue;
            }
            match self.collect(GC_GRACE).await {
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
            tokio::time::sleep((time / 4).min(GC_GRACE)).await;
            if let Err(error) = self.expire(ago(time)).await {
                tracing::error!("cannot delete unused templates: {error}");
            }
        }
    }

    /// Deletes the snapshots that were given a lifetime, once that is over.
    pub async fn expire_snapshots(self) {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            if !self.catalog.has_polling_turn() {
                continue;
            }
            // A failure is met again in the next round.
            for snapshot in self.catalog.expired_templates(Timestamp::now()).await.unwrap_or_default() {
                let _ = self.templates.of(&snapshot.project).remove(snapshot).await;
            }
        }
    }

    /// A `grace` that is shorter than the usual one also shortens the life of unused `layer-HASH` templates.
    pub(crate) async fn collect(&self, grace: Duration) -> Result<Collected> {
        let turn = self.turn.clone().lock_owned().await;
        // A full store takes no uploads, and only a collection can change that.
        let flush = async || {
            let warn = |error: &io::Error| tracing::warn!("the collection goes on without waiting: {error}");
            self.store.flush(UPLOAD_TIMEOUT).await.inspect_err(warn).is_ok()
        };
        let mut is_flushed = flush().await;
        let layer_lifetime = if grace < GC_GRACE { grace } else { grace.max(LAYER_LIFETIME) };
        // These steps write, so they fail on a full disk, where the collection is needed most.
        let expired = self.expire_layers(ago(layer_lifetime)).await;
        let repaired = roots::repair(&self.catalog, &self.store).await;
        let forgotten = self.catalog.forget_ancestors().await.map_err(Into::into);
        if let Err(error) = expired.and(repaired).and(forgotten) {
            tracing::warn!("the collection goes on, although its preparation failed: {error}");
        }
        if let Err(error) = self.volumes.collect().await {
            tracing::warn!("what crashes have left of volumes stays until the next collection: {error}");
        }
        // Any pull that saved a login before the horizon has ended, and the flush brings its template to the store.
        let horizon = ago(grace);
        is_flushed = is_flushed && flush().await;
        let Self { catalog, store, .. } = self.clone();
        let (sender, mut held) = mpsc::channel(MAX_READ_AHEAD);
        // What the catalog names stays, even if its root has been lost, or a dead node's late upload has replaced it.
        let staging = store.clone();
        tokio::spawn(async move {
            if let Err(error) = send_held(&catalog, &staging, &sender).await {
                let _ = sender.send(Err(io::Error::other(error))).await;
            }
        });
        let held = std::iter::from_fn(move || held.blocking_recv());
        let collected = blocking(move || (store.collect(grace, held), turn).0).await?;
        self.stored_bytes.send_replace(Some(collected.kept_bytes));
        if is_flushed {
            self.logins.collect(horizon, |name| collected.needs_login(name)).await?;
        }
        Ok(collected)
    }

    pub async fn check(&self, read_all: bool) -> Result<Findings> {
        let turn = self.take_turn().await?;
        let Self { catalog, store, .. } = self.clone();
        let reader = self.converter.reader().map_err(aenv_template::Error::from)?;
        let unrooted = roots::unrooted(&catalog, &store).await?;
        let unrooted = unrooted.into_iter().map(|it| (it.needed.id, it.needed.root)).collect();
        let mut known = catalog.root_ids().await?;
        let findings = blocking(move || {
            let _turn = turn;
            known.extend(adoption::all(&store)?.into_iter().flat_map(|(_, adoption)| adoption.roots));
            aenv_store::check(&reader, read_all, &known, &unrooted)
        });
        Ok(findings.await?)
    }

    /// Adds to the catalog the templates, snapshots and paused sandboxes that no server that runs has.
    pub async fn reindex(&self) -> Result<Reindexed> {
        let _turn = self.take_turn().await?;
        reindex::reindex(&self.catalog, &self.store, &self.volumes).await
    }

    /// Stops keeping data for the servers whose records were adopted, unless they have come back.
    pub async fn forget(&self) -> Result<Forgotten> {
        let _turn = self.take_turn().await?;
        reindex::forget(&self.catalog, &self.store, &self.volumes).await
    }

    /// Keeps other servers' reindexes from adopting this catalog's records. It never returns.
    pub async fn answer_roll_calls(self) {
        roll_call::keep_answering(self.catalog, self.store).await;
    }

    async fn expire_layers(&self, before: Timestamp) -> Result<()> {
        let is_hash =
            |text: &str| text.len() == LAYER_HASH_LENGTH && text.bytes().all(|it| it.is_ascii_hexdigit());
        for unused in self.catalog.named_templates_unused_since(LAYER_PREFIX, before).await? {
            let templates = self.templates.of(&unused.project);
            // A template stays if a user has given it another name.
            if let Some(template) = templates.look_up(unused.id.as_str()).await?
                && template.source == Source::Image
                && template.names.iter().all(|name| name.strip_prefix(LAYER_PREFIX).is_some_and(is_hash))
            {
                tracing::info!("deleting the unused template {}", template.id);
                templates.remove(template).await?;
            }
        }
        Ok(())
    }

    async fn expire(&self, before: Timestamp) -> Result<()> {
        loop {
            let unused = self.catalog.templates_unused_since(before).await?;
            if unused.is_empty() {
                return Ok(());
            }
            for template in unused {
                tracing::info!("deleting the unused template {}", template.id);
                self.templates.of(&template.project).remove(template).await?;
            }
        }
    }

    /// Waits for other jobs, and until all of this server's GC roots are in the store.
    async fn take_turn(&self) -> Result<tokio::sync::OwnedMutexGuard<()>> {
        let turn = self.turn.clone().lock_owned().await;
        Ok(self.store.flush(UPLOAD_TIMEOUT).await.map(|()| turn)?)
    }
}

fn ago(time: Duration) -> Timestamp {
    Timestamp::now().checked_sub(time).unwrap_or(Timestamp::MIN)
}

/// Sends every manifest that a record in the catalog needs.
async fn send_held(
    catalog: &Catalog,
    store: &Store,
    sender: &mpsc::Sender<io::Result<ManifestId>>,
) -> aenv_catalog::Result<()> {
    let hold = async |manifests: Vec<ManifestId>| {
        for manifest in manifests {
            let _ = sender.send(Ok(manifest)).await;
        }
    };
    let fallbacks_of = |sandbox: &Sandbox| match &sandbox.node {
        None => Vec::new(),
        // A durable fallback makes the earlier ones needless, but only the sandbox's node knows which are durable.
        Some(node) => {
            let is_durable = |manifest| node == catalog.node() && store.is_durable(manifest);
            sandbox.fallbacks[sandbox.fallbacks.iter().rposition(is_durable).unwrap_or(0)..].to_vec()
        }
    };
    let mut after = String::new();
    while let page @ [.., last] = &catalog.sandboxes_after(&after).await?[..] {
        after = last.id.to_string();
        let fallbacks = page.iter().flat_map(fallbacks_of);
        hold(page.iter().flat_map(|sandbox| sandbox.root().manifests).chain(fallbacks).collect()).await;
    }
    after.clear();
    while let page @ [.., (last, _)] = &catalog.template_manifests(&after).await?[..] {
        after = last.clone();
        hold(page.iter().map(|(_, manifest)| manifest.clone()).collect()).await;
    }
    Ok(())
}
