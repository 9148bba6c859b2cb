//! Waiting for room under a project's quota.

use std::time::{Duration, Instant};

use aenv_catalog::{Demand, ProjectCatalog, Reservation};
use aenv_types::SandboxId;

use crate::error::{Error, Result};

/// This is long enough for a kill or a pause that is under way. The SDKs try four times within their minute.
const QUOTA_TIMEOUT: Duration = Duration::from_secs(3);
/// Room may be made on another node, so only the catalog can tell.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn admit(
    catalog: &ProjectCatalog,
    sandbox: &SandboxId,
    demand: Demand,
) -> Result<Reservation> {
    let began = Instant::now();
    loop {
        match catalog.reserve(sandbox, demand).await? {
            Ok(reservation) => return Ok(reservation),
            Err(excess) if excess.is_hopeless() => return Err(Error::BeyondQuota(excess)),
            Err(excess) if began.elapsed() >= QUOTA_TIMEOUT => return Err(Error::QuotaFull(excess)),
            Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    }
}
