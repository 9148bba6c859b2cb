//! The tars that steps copy from. They are only ever opened in a guest.
//!
//! Each stays on the node that received it, and other nodes fetch it through [`UploadPeers`]. A running build has its
//! uploads on two nodes, so that it can go on when its own node dies.

mod directory;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Hold, HoldKind};
use aenv_store::DiskSpace;
use aenv_sync::{InUse, blocking};
use aenv_template::{Allowance, Storage, Templates};
use aenv_types::{Id, Project};
use anyhow::Context;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use tempfile::NamedTempFile;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;
use tokio_util::io::ReaderStream;

use self::directory::{Claim, Directory};
use crate::cache::LIFETIME;
use crate::{Error, Result};

const MAX_BYTES: u64 = 10 << 30;
/// What even an empty file counts for in a quota.
const MIN_QUOTA_BYTES: u64 = 4096;

/// The other nodes that may have an upload, or take a copy of one.
#[async_trait]
pub trait UploadPeers: Send + Sync {
    /// Tells them that this node has the upload, and will keep it for `lifetime`.
    async fn announce(&self, name: &Id, lifetime: Duration) -> Result<()>;

    /// Reads the upload from any other node that has it.
    async fn read(&self, name: &Id) -> Result<Option<BoxStream<'static, io::Result<Bytes>>>>;

    /// Has one other node fetch a copy.
    async fn replicate(&self, name: &Id, project: &Project);
}

#[derive(Clone)]
pub struct Uploads {
    directory: Arc<Directory>,
    templates: Templates,
    peers: Option<Arc<dyn UploadPeers>>,
    /// A lock for each upload that is being fetched from another node, so that it is fetched only once.
    fetching: Arc<InUse<Id, Mutex<()>>>,
}

/// One project's uploads. Clients choose the keys, so the same key in another project is another file.
pub struct ProjectUploads {
    all: Uploads,
    project: Project,
    storage: Storage,
}

impl Uploads {
    pub fn open(
        directory: &Path,
        templates: Templates,
        peers: Option<Arc<dyn UploadPeers>>,
    ) -> io::Result<Self> {
        let directory = Directory::open(directory, DiskSpace::of)?;
        Ok(Self { directory, templates, peers, fetching: Arc::default() })
    }

    /// Reads this node's copy for another node, and renews its lifetime.
    pub async fn read_own(&self, name: &Id) -> Result<Option<ReaderStream<File>>> {
        if self.directory.read(name, None)?.is_none() {
            self.scan().await?;
        }
        Ok(self.open_own(name, None).await?.map(chunks))
    }

    /// Gives this node a copy of another node's upload, unless it has one.
    pub async fn fetch(&self, name: &Id, project: &Project) -> Result<()> {
        let _only_one = self.fetching.get_or(name.clone(), Arc::default).lock_owned().await;
        if self.directory.read(name, Some(project))?.is_none()
            && let Some(tar) = self.read_remote(name).await?
        {
            self.persist(self.receive(project, None, tar).await?, name).await?;
        }
        Ok(())
    }

    pub(crate) fn of(&self, project: &Project) -> ProjectUploads {
        ProjectUploads {
            all: self.clone(),
            project: project.clone(),
            storage: self.templates.storage(project),
        }
    }

    /// Deletes this node's copies of uploads that were evicted to make room in a project's quota.
    pub(crate) fn evict(&self, names: &[Id]) {
        names.iter().for_each(|name| self.directory.evict(name));
    }

    async fn open_own(&self, name: &Id, project: Option<&Project>) -> Result<Option<std::fs::File>> {
        let file = self.directory.read(name, project)?;
        if let (Some(_), Some(peers)) = (&file, &self.peers) {
            peers.announce(name, LIFETIME).await?;
        }
        Ok(file)
    }

    async fn read_remote(&self, name: &Id) -> Result<Option<BoxStream<'static, io::Result<Bytes>>>> {
        let Some(peers) = &self.peers else { return Ok(None) };
        peers.read(name).await
    }

    /// Room is claimed as the bytes arrive, so a client that sends slowly holds only what it has sent.
    async fn receive(
        &self,
        project: &Project,
        allowance: Option<&Allowance>,
        tar: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<(NamedTempFile, Claim)> {
        if self.directory.is_scan_due() {
            self.scan().await?;
        }
        let (temporary, mut claim) = self.directory.create(project).await?;
        let mut file = File::from(temporary.reopen()?);
        let mut tar = std::pin::pin!(tar);
        let broke_off = |error| Error::Invalid(format!("the files did not arrive whole: {error}"));
        while let Some(chunk) = tar.try_next().await.map_err(broke_off)? {
            if claim.length() + chunk.len() as u64 > MAX_BYTES {
                return Err(Error::TooLarge);
            }
            let arriving = claim.grow(chunk.len() as u64).await?;
            if let Some(allowance) = allowance {
                allowance.check_quota(arriving)?;
                allowance.check_disk(chunk.len() as u64).await?;
            }
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        Ok((temporary, claim))
    }

    async fn persist(&self, (file, claim): (NamedTempFile, Claim), name: &Id) -> Result<()> {
        let own = name.clone();
        blocking(move || claim.persist(file, &own)).await?;
        self.open_own(name, None).await.map(drop)
    }

    async fn scan(&self) -> io::Result<()> {
        let directory = self.directory.clone();
        blocking(move || directory.scan()).await
    }
}

impl ProjectUploads {
    /// Whether the upload exists, in which case its lifetime is renewed. Fails if it is missing and the quota is full.
    pub async fn has(&self, key: &Id) -> Result<bool> {
        let name = self.name(key);
        let is_counted = self.storage.renew(&name, LIFETIME).await?;
        match self.all.open_own(&name, Some(&self.project)).await? {
            Some(_) if is_counted => Ok(true),
            Some(file) => self.count(&name, file.metadata()?.len()).await.map(|()| true),
            None if is_counted && self.all.read_remote(&name).await?.is_some() => Ok(true),
            None => Ok(self.storage.check().await.map(|_| false)?),
        }
    }

    /// Stores an upload. A declared `length` that is too great is refused at once. An interrupted upload leaves nothing.
    pub async fn put(
        &self,
        key: &Id,
        length: Option<u64>,
        tar: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<()> {
        let length = length.unwrap_or(0);
        if length > MAX_BYTES {
            return Err(Error::TooLarge);
        }
        let name = self.name(key);
        let allowance = self.storage.check().await?;
        allowance.check(length).await?;
        self.all.directory.check_length(length)?;
        let (file, claim) = self.all.receive(&self.project, Some(&allowance), tar).await?;
        self.count(&name, claim.length()).await?;
        self.all.persist((file, claim), &name).await
    }

    pub(crate) async fn read(&self, key: &Id) -> anyhow::Result<ReaderStream<File>> {
        const MISSING: &str = "its files were not uploaded, or have expired or made room for others: upload them and build again";
        let name = self.name(key);
        self.all.fetch(&name, &self.project).await?;
        Ok(chunks(self.all.open_own(&name, Some(&self.project)).await?.context(MISSING)?))
    }

    /// Buffers a tar on disk, so that the VM that sends it can end before the VM that receives it starts.
    pub(crate) async fn spool(
        &self,
        tar: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<BoxStream<'static, io::Result<Bytes>>> {
        let (file, claim) = self.all.receive(&self.project, None, tar).await?;
        // The stream owns the claim, so the room stays taken until the tar has been read.
        Ok(chunks(file.reopen()?).inspect(move |_| _ = &claim).boxed())
    }

    /// Keeps a build's uploads from being evicted, or lost with this node, until the future is dropped.
    pub(crate) async fn keep(&self, keys: BTreeSet<Id>) -> Infallible {
        let names: Vec<_> = keys.iter().map(|key| self.name(key)).collect();
        let mut pins = Vec::new();
        let keeping = async {
            for name in &names {
                self.all.directory.read(name, Some(&self.project))?;
                pins.push(self.all.directory.pin(name));
            }
            for name in &names {
                self.storage.renew(name, LIFETIME).await?;
            }
            let Some(peers) = &self.all.peers else { return Ok(()) };
            for name in &names {
                self.all.fetch(name, &self.project).await?;
                pins.push(self.all.directory.pin(name));
                peers.replicate(name, &self.project).await;
            }
            Result::Ok(())
        };
        // This is only a warning, because a step whose files are missing fails with its own message.
        if let Err(error) = keeping.await {
            tracing::warn!("cannot protect the uploads of a build: {error}");
        }
        std::future::pending().await
    }

    /// Counts an upload in the project's quota.
    async fn count(&self, name: &Id, length: u64) -> Result<()> {
        // A client may send other content under the same key.
        let content = Id::derived(&[name.as_str().as_bytes(), &length.to_le_bytes()]);
        let objects = [(content, length.max(MIN_QUOTA_BYTES))].into();
        let hold = Hold { id: name.clone(), kind: HoldKind::Upload, objects, lifetime: LIFETIME };
        let mut evicted = self.storage.admit(&hold).await?;
        evicted.retain(|other| other != name);
        self.all.evict(&evicted);
        Ok(())
    }

    fn name(&self, key: &Id) -> Id {
        Id::derived(&[self.project.as_str().as_bytes(), key.as_str().as_bytes()])
    }
}

fn chunks(file: std::fs::File) -> ReaderStream<File> {
    ReaderStream::with_capacity(file.into(), 256 << 10)
}

#[cfg(test)]
mod tests {
    use aenv_catalog::{Catalog, Location, Quota};
    use aenv_store::Store;
    use aenv_types::NodeId;
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn only_a_whole_upload_that_fits_the_quota_is_kept() {
        let (home, project) = (tempfile::tempdir().unwrap(), Project::default());
        let path = |name| home.path().join(name);
        let store = Store::open(&path("store").display().to_string(), &path("staging")).unwrap();
        let catalog = Catalog::open(&Location::File(path("catalog")), NodeId::random()).await.unwrap();
        catalog.set_quota(&project, Quota { storage_mib: Some(1), ..Quota::default() }).await.unwrap();
        let uploads =
            Uploads::open(&path("uploads"), Templates::new(catalog, store, None), None).unwrap().of(&project);
        let [used, unused, last, refused] = [(); 4].map(|()| Id::random());
        let chunk = || Ok(Bytes::from(vec![0; 400 << 10]));
        for key in [&used, &unused, &last] {
            uploads.put(key, None, stream::iter([chunk()])).await.unwrap();
            assert!(uploads.has(&used).await.unwrap());
        }
        let breaking = stream::iter([chunk(), Err(io::ErrorKind::UnexpectedEof.into())]);
        assert!(matches!(uploads.put(&refused, None, breaking).await, Err(Error::Invalid(_))));
        assert!(matches!(uploads.put(&refused, Some(u64::MAX), stream::empty()).await, Err(Error::TooLarge)));
        let endless = uploads.put(&refused, None, stream::repeat_with(chunk)).await;
        assert!(endless.unwrap_err().to_string().contains("quota of 1 for MiB of storage"));

        assert!(uploads.has(&last).await.unwrap() && !uploads.has(&unused).await.unwrap());
        assert_eq!(std::fs::read_dir(path("uploads")).unwrap().count(), 2);
    }
}
