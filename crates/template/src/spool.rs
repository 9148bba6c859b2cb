//! Receiving a layer into a file, so that its conversion never waits for the sender.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::io::{AsyncWriteExt, BufWriter};

const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// The disk's free space is measured each time that a project has spooled this much more.
const STRIDE: u64 = 16 << 20;

/// An OCI layer's bytes as they arrive.
pub trait Blob: Stream<Item = io::Result<Bytes>> + Send {}

impl<T: Stream<Item = io::Result<Bytes>> + Send> Blob for T {}

/// A layer that has arrived whole.
pub(crate) struct Spool {
    file: File,
    _share: Share,
}

/// One layer's part of all that its project has spooled.
struct Share {
    bytes: u64,
    total: Arc<AtomicU64>,
}

impl Spool {
    /// Writes `blob` to `file`, and counts it in `total` until the result is dropped.
    ///
    /// A fault of the sender's is [`aenv_image::Error::Registry`].
    pub(crate) async fn receive(
        blob: impl Blob,
        file: File,
        total: Arc<AtomicU64>,
        check_size: impl Fn(u64) -> aenv_image::Result<()>,
    ) -> aenv_image::Result<Self> {
        let mut blob = pin!(blob);
        let mut file = BufWriter::with_capacity(256 << 10, tokio::fs::File::from_std(file));
        let mut share = Share { bytes: 0, total };
        while let Some(chunk) = next_chunk(&mut blob).await? {
            let length = chunk.len() as u64;
            let before = share.total.fetch_add(length, Relaxed);
            share.bytes += length;
            check_size(share.bytes)?;
            if before / STRIDE != (before + length) / STRIDE {
                check_space(file.get_ref(), before + length)?;
            }
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        let mut file = file.into_inner().into_std().await;
        file.rewind()?;
        Ok(Self { file, _share: share })
    }
}

impl Read for Spool {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

async fn next_chunk(blob: &mut (impl Blob + Unpin)) -> aenv_image::Result<Option<Bytes>> {
    let chunk = tokio::time::timeout(SILENCE_TIMEOUT, blob.try_next()).await;
    chunk
        .unwrap_or_else(|_| Err(io::Error::other("nothing came for a minute")))
        .map_err(|why| aenv_image::Error::Registry(format!("a layer's transfer broke off: {why}; try again")))
}

/// Converting layers takes their size again. To insist on that room also keeps one project from filling the disk with
/// endless or countless uploads.
fn check_space(file: &tokio::fs::File, spooled: u64) -> io::Result<()> {
    let disk = rustix::fs::fstatvfs(file)?;
    if disk.f_bavail.saturating_mul(disk.f_frsize) < spooled {
        let message = "the server's disk has no room to convert the layer: import fewer at once, or free some space there";
        return Err(io::Error::new(io::ErrorKind::StorageFull, message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn a_project_spools_no_more_than_the_disk_has_left() {
        let receive = async |total: &Arc<AtomicU64>| {
            let blob = stream::iter([Ok(Bytes::from_static(b"layer"))]);
            Spool::receive(blob, tempfile::tempfile().unwrap(), total.clone(), |_| Ok(())).await
        };
        let total = Arc::new(AtomicU64::new(0));
        let spool = receive(&total).await.unwrap();
        assert_eq!(total.load(Relaxed), 5);
        assert_eq!((io::read_to_string(spool).unwrap().as_str(), total.load(Relaxed)), ("layer", 0));

        let more_than_any_disk = (1 << 60) - 1;
        total.store(more_than_any_disk, Relaxed);
        assert!(receive(&total).await.err().unwrap().to_string().contains("no room"));
        assert_eq!(total.load(Relaxed), more_than_any_disk);
    }
}
