//! Receiving a layer into a file, so that its conversion never waits for the sender.

use std::fs::File;
use std::io::{self, Seek};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use tokio::io::{AsyncWriteExt, BufWriter};

use crate::storage::blame_layer;
use crate::{Allowance, Result};

const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// An OCI layer's bytes as they arrive.
pub trait Blob: Stream<Item = io::Result<Bytes>> + Send {}

impl<T: Stream<Item = io::Result<Bytes>> + Send> Blob for T {}

/// A layer in a scratch file.
pub(crate) struct Spool {
    pub(crate) file: File,
    bytes: u64,
    /// The bytes of all the layers that its project has spooled.
    total: Arc<AtomicU64>,
}

impl Spool {
    /// Writes `blob` to `file`, and counts it in `total` until the result is dropped.
    ///
    /// If the sender fails, the error is the registry's own, or else [`aenv_image::Error::Registry`].
    pub(crate) async fn receive(
        blob: impl Blob,
        file: File,
        total: Arc<AtomicU64>,
        allowance: &Allowance,
    ) -> Result<Self> {
        let mut blob = pin!(blob);
        let mut writer = BufWriter::with_capacity(256 << 10, tokio::fs::File::from_std(file.try_clone()?));
        let mut spool = Self { file, bytes: 0, total };
        while let Some(chunk) = blob.try_next().await.map_err(failure)? {
            let length = chunk.len() as u64;
            let spooled = spool.total.fetch_add(length, Relaxed) + length;
            spool.bytes += length;
            allowance.check_quota(spool.bytes).map_err(blame_layer)?;
            // Converting the project's spooled layers will take their size again.
            allowance.check_disk(spooled).await?;
            writer.write_all(&chunk).await?;
        }
        writer.flush().await?;
        spool.file.rewind()?;
        Ok(spool)
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

fn failure(error: io::Error) -> aenv_image::Error {
    let broken = |why| aenv_image::Error::Registry(format!("a layer's transfer broke off: {why}; try again"));
    error.downcast().unwrap_or_else(broken)
}

/// Fails an upload whose sender falls silent. A pull has timeouts of its own, and may wait out a rate limit.
pub(crate) fn with_timeout(blob: impl Blob) -> impl Blob {
    stream::try_unfold(Box::pin(blob), |mut blob| async {
        let chunk = tokio::time::timeout(SILENCE_TIMEOUT, blob.try_next()).await;
        Ok(chunk.map_err(|_| io::Error::other("nothing came for a minute"))??.map(|chunk| (chunk, blob)))
    })
}

#[cfg(test)]
mod tests {
    use aenv_catalog::{Catalog, Location};
    use aenv_store::Store;
    use aenv_types::{NodeId, Project};

    use super::*;
    use crate::Storage;

    #[tokio::test]
    async fn a_project_spools_no_more_than_the_disk_has_left() {
        let home = tempfile::tempdir().unwrap();
        let path = |name| home.path().join(name);
        let store = Store::open(path("store").to_str().unwrap(), &path("staging")).unwrap();
        let catalog = Catalog::open(&Location::File(path("catalog")), NodeId::random()).await.unwrap();
        let allowance = Storage { catalog: catalog.of(&Project::default()), store }.check().await.unwrap();
        let receive = async |total: &Arc<AtomicU64>| {
            let blob = stream::iter([Ok(Bytes::from_static(b"layer"))]);
            Spool::receive(blob, tempfile::tempfile().unwrap(), total.clone(), &allowance).await
        };
        let total = Arc::new(AtomicU64::new(0));
        let spool = receive(&total).await.unwrap();
        assert_eq!(total.load(Relaxed), 5);
        assert_eq!(io::read_to_string(&spool.file).unwrap(), "layer");
        drop(spool);
        assert_eq!(total.load(Relaxed), 0);

        let more_than_any_disk = (1 << 60) - 1;
        total.store(more_than_any_disk, Relaxed);
        assert!(receive(&total).await.err().unwrap().to_string().contains("nearly full"));
        assert_eq!(total.load(Relaxed), more_than_any_disk);
    }
}
