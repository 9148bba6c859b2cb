//! The blobs whose upload has failed. Each waits for its next attempt, while the others go on.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_sync::lock;
use aenv_types::Id;

use crate::Shelf;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
pub(crate) const MAX_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct FailedUploads(Mutex<HashMap<(Shelf, Id), Failure>>);

struct Failure {
    cause: String,
    backoff: Duration,
    retry_at: Instant,
}

impl FailedUploads {
    /// Runs `upload`, and notes how it went.
    pub(crate) fn attempt(&self, blob: &(Shelf, Id), upload: impl FnOnce() -> io::Result<()>) {
        let began = Instant::now();
        let outcome = upload();
        let mut failures = lock(&self.0);
        let backoff = failures.remove(blob).map_or(FIRST_BACKOFF, |last| MAX_BACKOFF.min(2 * last.backoff));
        let Err(error) = outcome else { return };
        let cause = format!("{}: {error}", blob.0.key(&blob.1));
        tracing::warn!("an upload failed: {cause}");
        // A blob that takes long to fail must leave the others their share of the time.
        failures.insert(
            blob.clone(),
            Failure { cause, backoff, retry_at: Instant::now() + backoff + began.elapsed() },
        );
    }

    pub(crate) fn is_due(&self, blob: &(Shelf, Id)) -> bool {
        lock(&self.0).get(blob).is_none_or(|failure| failure.retry_at <= Instant::now())
    }

    /// Why a blob has failed, if one that is still staged has.
    pub(crate) fn cause(&self, is_staged: impl Fn(&(Shelf, Id)) -> bool) -> Option<String> {
        let mut failures = lock(&self.0);
        failures.retain(|blob, _| is_staged(blob));
        failures.values().map(|failure| &failure.cause).min().cloned()
    }
}
