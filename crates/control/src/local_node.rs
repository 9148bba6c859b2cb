//! The node that this process serves: its capacity, its figures and its uploads to the store.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::NodeStatus;
use aenv_cluster::Need;
use aenv_machine::{Change, Comparison, Differ, Lock, Machines, Subject};
use aenv_storaged::Status;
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
    machines: Arc<Machines>,
    differ: Arc<Differ>,
}

/// What this node has captured and not yet uploaded.
pub struct UploadStatus {
    pub staged_bytes: u64,
    pub waiting: io::Result<usize>,
    /// Why uploads fail, while they do.
    pub error: Option<String>,
}

impl LocalNode {
    pub(crate) fn new(machines: Arc<Machines>) -> Self {
        Self { differ: Differ::new(machines.clone()).into(), machines }
    }

    pub fn status(&self) -> NodeStatus {
        let memory = self.machines.memory_use();
        let pools = self.machines.pools().count();
        NodeStatus {
            vms: memory.vms,
            promised_bytes: memory.promised,
            private_bytes: memory.private,
            server_bytes: memory.servers,
            bytes_left: memory.left,
            pooled_vmms: pools.vmms,
            pooled_vms: pools.vms,
            pooled_vms_due: pools.due_vms,
            pool_size: pools.capacity,
        }
    }

    /// Fails, instead of waiting, if the volume server is stuck.
    pub async fn storage_status(&self) -> Result<Status> {
        let status = timeout(STATUS_TIMEOUT, self.machines.storage().status()).await;
        let silent =
            |_| Error::unavailable("the volume server does not answer: see its log, in HOME/run/volumes");
        status.map_err(silent)?.map_err(Error::unavailable)
    }

    pub fn upload_status(&self) -> UploadStatus {
        let store = self.machines.store();
        UploadStatus {
            staged_bytes: store.staged_bytes(),
            waiting: store.waiting(),
            error: store.upload_error(),
        }
    }

    pub fn free_disk_bytes(&self) -> u64 {
        self.machines.storage().free_bytes()
    }

    pub async fn empty_pools(&self) {
        self.machines.pools().empty().await;
    }

    /// Reads part of a layer through this node's cache, for another node.
    pub async fn read_layer(&self, layer: LayerId, range: Range<u64>) -> Result<Vec<u8>> {
        self.machines.storage().read_layer(layer, range).await.map_err(Error::unavailable)
    }

    /// How many sandboxes can start here without waiting for memory.
    pub fn free_slots(&self) -> usize {
        self.machines.free_slots().try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn platform(&self) -> &Platform {
        self.machines.platform()
    }

    pub(crate) fn set_draining(&self, is_draining: bool) {
        self.machines.set_draining(is_draining);
    }

    /// What a node needs in order to restore `manifest`.
    pub(crate) async fn need_for(&self, manifest: &ManifestId) -> Need {
        match timeout(MANIFEST_TIMEOUT, self.machines.manifest(manifest)).await {
            Ok(Ok(snapshot)) => Need::of(&snapshot),
            _ => Need::default(),
        }
    }

    /// Waits until all that is staged is in the store. Gives up once uploads have kept failing for `timeout`.
    pub(crate) async fn flush(&self, timeout: Duration) -> Result<()> {
        self.machines.store().flush(timeout).await.map_err(Error::unavailable)
    }

    pub(crate) async fn flush_conversions(&self) -> Result<()> {
        self.machines.store().flush_conversions(UPLOAD_TIMEOUT).await.map_err(Error::unavailable)
    }

    pub(crate) async fn trim_base_snapshots(&self, max_idle: Duration) {
        if let Err(error) = self.machines.base_snapshots().trim(max_idle).await {
            tracing::warn!("unused base snapshots stay until the next collection: {error:#}");
        }
    }

    /// Keeps this server's other processes, which exist after a reload, from working on the same request.
    pub(crate) async fn lock_request(&self, request: &Id) -> Lock {
        self.machines.inventory().locks().lock(Subject::Request(request)).await
    }

    pub(crate) async fn export(&self, project: &Project, manifest: &ManifestId) -> Result<Body> {
        Ok(Body::from_stream(aenv_machine::export(&self.machines, project, manifest).await?))
    }

    pub(crate) async fn diff(&self, project: &Project, comparison: Comparison) -> Result<Vec<Change>> {
        Ok(self.differ.diff(project, comparison).await?)
    }
}
