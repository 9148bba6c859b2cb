//! The node that this process serves: its capacity, its figures and its uploads to the store.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::NodeStatus;
use aenv_cluster::Need;
use aenv_sandbox::{Change, Comparison, Lock, Node, Subject};
use aenv_storaged::Status;
use aenv_store::Store;
use aenv_types::{Id, LayerId, ManifestId, Platform, Project};
use axum::body::Body;
use tokio::time::timeout;

use crate::{Error, Result};

/// Placement does without a manifest that the store takes longer to return.
const MANIFEST_TIMEOUT: Duration = Duration::from_secs(2);
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// How long uploads may keep failing before an operation that needs them fails.
pub(crate) const UPLOAD_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct LocalNode {
    node: Arc<Node>,
    store: Store,
}

/// What this node has captured and not yet uploaded.
pub struct UploadStatus {
    pub staged_bytes: u64,
    pub waiting: io::Result<usize>,
    /// Why uploads fail, while they do.
    pub error: Option<String>,
}

impl LocalNode {
    pub(crate) fn new(node: Arc<Node>, store: Store) -> Self {
        Self { node, store }
    }

    pub fn status(&self) -> NodeStatus {
        let memory = self.node.memory_use();
        let pools = self.node.count_spares();
        NodeStatus {
            vms: memory.vms,
            promised_bytes: memory.promised,
            private_bytes: memory.private,
            server_bytes: memory.servers,
            bytes_left: memory.left,
            spares: pools.vmms,
            standbys: pools.standbys,
            standbys_due: pools.standbys_due,
            most_spares: pools.most,
        }
    }

    /// Fails, instead of waiting, if the volume server is stuck.
    pub async fn volumes_status(&self) -> Result<Status> {
        let status = timeout(STATUS_TIMEOUT, self.node.volumes().status()).await;
        let silent =
            |_| Error::unavailable("the volume server does not answer: see its log, in HOME/run/volumes");
        status.map_err(silent)?.map_err(Error::unavailable)
    }

    pub fn upload_status(&self) -> UploadStatus {
        let store = &self.store;
        UploadStatus { staged_bytes: store.staged_bytes(), waiting: store.waiting(), error: store.trouble() }
    }

    pub fn free_disk_bytes(&self) -> u64 {
        self.node.volumes().free_bytes()
    }

    pub async fn empty_pools(&self) {
        self.node.drop_spares().await;
    }

    /// Reads part of a layer through this node's cache, for another node.
    pub async fn read_layer(&self, layer: LayerId, range: Range<u64>) -> Result<Vec<u8>> {
        self.node.volumes().read_layer(layer, range).await.map_err(Error::unavailable)
    }

    /// How many sandboxes can start here without waiting for memory.
    pub fn free_slots(&self) -> usize {
        self.node.places().try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn platform(&self) -> &Platform {
        self.node.platform()
    }

    pub(crate) fn set_draining(&self, is_draining: bool) {
        self.node.set_draining(is_draining);
    }

    /// What a node needs in order to restore `manifest`.
    pub(crate) async fn need_for(&self, manifest: &ManifestId) -> Need {
        match timeout(MANIFEST_TIMEOUT, self.node.manifest(manifest)).await {
            Ok(Ok(snapshot)) => Need::of(&snapshot),
            _ => Need::default(),
        }
    }

    /// Waits until all that is staged is in the store. Gives up once uploads have kept failing for `timeout`.
    pub(crate) async fn flush(&self, timeout: Duration) -> Result<()> {
        self.store.flush(timeout).await.map_err(Error::unavailable)
    }

    pub(crate) async fn flush_conversions(&self) -> Result<()> {
        self.store.flush_conversions(UPLOAD_TIMEOUT).await.map_err(Error::unavailable)
    }

    pub(crate) async fn trim_base_snapshots(&self, max_idle: Duration) {
        if let Err(error) = self.node.trim_blanks(max_idle).await {
            tracing::warn!("unused base snapshots stay until the next collection: {error:#}");
        }
    }

    /// Keeps this server's other processes, which exist after a reload, from working on the same request.
    pub(crate) async fn lock_request(&self, request: &Id) -> Lock {
        self.node.locks().lock(Subject::Request(request)).await
    }

    pub(crate) async fn export(&self, project: &Project, manifest: &ManifestId) -> Result<Body> {
        Ok(Body::from_stream(self.node.export(project, manifest).await?))
    }

    pub(crate) async fn diff(&self, project: &Project, comparison: Comparison) -> Result<Vec<Change>> {
        Ok(self.node.diff(project, comparison).await?)
    }
}
