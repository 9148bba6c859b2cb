//! Measures a VM from outside, so that its guest can neither delay nor forge the figures.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_egress::Refusal;
use aenv_host::Usage;
use aenv_storaged::StorageClient;
use aenv_types::{Counters, Sample, VmId};
use tokio::task::JoinHandle;
use tokio::time::timeout;

const STORAGE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Measurement {
    /// A VM that has exited has none.
    pub sample: Option<Sample>,
    /// The destinations that were refused since the last measurement.
    pub refusals: Vec<Refusal>,
}

/// `process` is the VMM's directory in `/proc`. The work starts at once, so that it can overlap with a capture.
pub(crate) fn measure(
    vm: VmId,
    process: PathBuf,
    storage: Arc<StorageClient>,
    refusals: impl Future<Output = Vec<Refusal>> + Send + 'static,
) -> JoinHandle<Measurement> {
    tokio::spawn(async move {
        let own = tokio::task::spawn_blocking(move || {
            Usage::of(&process).ok().zip(aenv_net::traffic(&process).ok())
        });
        // The storage daemon of an earlier release counts nothing.
        let (disk, refusals) = tokio::join!(timeout(STORAGE_TIMEOUT, storage.disk_traffic(&vm)), refusals);
        let disk = disk.ok().map(Result::unwrap_or_default);
        let sample = own.await.unwrap_or_default().zip(disk).map(
            |((usage, (sent, received)), (disk_read, disk_written))| {
                let cpu_millis = usage.cpu_time.as_millis().try_into().unwrap_or_default();
                let counters = Counters { cpu_millis, disk_read, disk_written, sent, received };
                Sample { vm, counters, memory_bytes: usage.private_bytes }
            },
        );
        Measurement { sample, refusals }
    })
}
