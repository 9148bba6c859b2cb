//! What protocols may ask about the node that this process serves: its capacity, its figures and its uploads.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::NodeStatus;
use aenv_machine::Machines;
use aenv_storaged::Status;
use aenv_types::LayerId;
use tokio::time::timeout;

use crate::{Error, Result};

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct LocalNode(pub(crate) Arc<Machines>);

/// What this node has captured and not yet uploaded.
pub struct UploadStatus {
    pub staged_bytes: u64,
    /// The free space on the disk on which it waits.
    pub free_bytes: u64,
    pub waiting: io::Result<usize>,
    /// Why uploads fail, while they do.
    pub error: Option<String>,
}

impl LocalNode {
    /// Gives this node's proxy the secrets that have changed.
    pub async fn refresh_secrets(&self) -> Result<()> {
        self.0.egress().refresh_secrets().await.map_err(Error::unavailable)
    }

    pub fn status(&self) -> NodeStatus {
        let memory = self.0.memory_use();
        let pools = self.0.pools().count();
        NodeStatus {
            vms: memory.vms,
            kept_vms: memory.kept_vms,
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

    /// Fails, instead of waiting, if the storage daemon is stuck.
    pub async fn storage_status(&self) -> Result<Status> {
        let status = timeout(STATUS_TIMEOUT, self.0.storage().status()).await;
        let silent =
            |_| Error::unavailable("the storage daemon does not answer: see its log, in HOME/run/volumes");
        status.map_err(silent)?.map_err(Error::unavailable)
    }

    pub fn upload_status(&self) -> UploadStatus {
        let store = self.0.store();
        UploadStatus {
            staged_bytes: store.staged_bytes(),
            free_bytes: self.0.storage().free_bytes(),
            waiting: store.waiting(),
            error: store.upload_error(),
        }
    }

    pub async fn empty_pools(&self) {
        self.0.empty_caches().await;
    }

    /// Reads part of a layer through this node's cache, for another node.
    pub async fn read_layer(&self, layer: LayerId, range: Range<u64>) -> Result<Vec<u8>> {
        self.0.storage().read_layer(layer, range).await.map_err(Error::unavailable)
    }

    /// Fails unless a sandbox can start here without waiting for memory.
    pub fn require_room(&self) -> Result<()> {
        if self.0.free_slots() == 0 { Err(Error::Declined("no room".into())) } else { Ok(()) }
    }
}
