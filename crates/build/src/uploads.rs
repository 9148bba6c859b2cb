//! The tars that steps copy from. They are only ever opened in a guest.
//!
//! In a cluster each stays on the node that got it, and the catalog tells the others where to fetch it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use aenv_catalog::{Catalog, Project};
use aenv_cluster::Cluster;
use aenv_store::Id;
use anyhow::Context;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tempfile::NamedTempFile;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::cache::LIFETIME;
use crate::{Error, Result};

pub const UPLOADS_PATH: &str = "/aenv/peer/uploads";
const LARGEST: u64 = 10 << 30;

#[derive(Clone)]
pub struct Uploads {
    directory: PathBuf,
    cluster: Option<(Arc<Cluster>, Catalog)>,
}

/// One project's. Clients choose the keys, so the same key in another project is another file.
pub struct ProjectUploads {
    all: Uploads,
    project: Project,
}

impl Uploads {
    pub fn open(directory: &Path, cluster: Option<(Arc<Cluster>, Catalog)>) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        sweep(directory)?;
        Ok(Self { directory: directory.into(), cluster })
    }

    /// This node's own copy, which then stays for as long as a new one would.
    pub async fn read_own(&self, name: &Id) -> Result<Option<ReaderStream<File>>> {
        let file = match fs::File::open(self.directory.join(name.as_str())) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        file.set_modified(SystemTime::now())?;
        if let Some((_, catalog)) = &self.cluster {
            catalog.hold_upload(name, LIFETIME).await?;
        }
        Ok(Some(chunks(file.into())))
    }

    async fn read_anothers(&self, name: &Id) -> Result<Option<impl Stream<Item = io::Result<Bytes>>>> {
        let Some((cluster, catalog)) = &self.cluster else { return Ok(None) };
        let Some(holder) = catalog.holder_of_upload(name).await? else { return Ok(None) };
        let body = cluster.get(&holder, &format!("{UPLOADS_PATH}/{name}")).await;
        Ok(body.map(|body| body.into_data_stream().map_err(io::Error::other)))
    }

    pub(crate) fn of(&self, project: &Project) -> ProjectUploads {
        ProjectUploads { all: self.clone(), project: project.clone() }
    }

    /// Lets the VM that sends a tar end before the one that takes it starts.
    pub(crate) async fn spool(
        &self,
        tar: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<ReaderStream<File>> {
        Ok(chunks(self.receive(tar).await?.reopen()?.into()))
    }

    async fn receive(&self, tar: impl Stream<Item = io::Result<Bytes>>) -> Result<NamedTempFile> {
        let (temporary, mut tar) = (NamedTempFile::new_in(&self.directory)?, std::pin::pin!(tar));
        let (mut file, mut length) = (File::from(temporary.reopen()?), 0);
        let broke_off = |error| Error::Invalid(format!("the files did not arrive whole: {error}"));
        while let Some(chunk) = tar.try_next().await.map_err(broke_off)? {
            length += chunk.len() as u64;
            if length > LARGEST {
                return Err(Error::TooLarge);
            }
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        Ok(temporary)
    }
}

impl ProjectUploads {
    /// If so, it stays for as long as a new one would.
    pub async fn has(&self, key: &Id) -> Result<bool> {
        let name = self.name(key);
        Ok(self.all.read_own(&name).await?.is_some() || self.all.read_anothers(&name).await?.is_some())
    }

    /// Refuses at once a `length` that is declared and too great. One that breaks off leaves nothing.
    pub async fn put(
        &self,
        key: &Id,
        length: Option<u64>,
        tar: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<()> {
        if length.is_some_and(|length| length > LARGEST) {
            return Err(Error::TooLarge);
        }
        let (file, path, directory) =
            (self.all.receive(tar).await?, self.path(key), self.all.directory.clone());
        let keep = move || {
            file.as_file().sync_data()?;
            file.persist(path)?;
            sweep(&directory)
        };
        tokio::task::spawn_blocking(keep).await.map_err(io::Error::other)??;
        self.has(key).await.map(drop)
    }

    pub(crate) async fn read(&self, key: &Id) -> anyhow::Result<ReaderStream<File>> {
        if !self.path(key).exists()
            && let Some(tar) = self.all.read_anothers(&self.name(key)).await?
        {
            self.put(key, None, tar).await?;
        }
        let file = File::open(self.path(key)).await;
        Ok(chunks(file.context("its files were not uploaded, or have expired: upload them and build again")?))
    }

    fn name(&self, key: &Id) -> Id {
        Id::derived(&[self.project.as_str().as_bytes(), key.as_str().as_bytes()])
    }

    fn path(&self, key: &Id) -> PathBuf {
        self.all.directory.join(self.name(key).as_str())
    }
}

fn chunks(file: File) -> ReaderStream<File> {
    ReaderStream::with_capacity(file, 256 << 10)
}

fn sweep(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let age = path.metadata().and_then(|file| file.modified()).map(|time| time.elapsed());
        if matches!(age, Ok(Ok(age)) if age > LIFETIME) {
            // Another sweep may have been quicker.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn only_a_whole_upload_is_kept_and_only_while_it_is_asked_for() {
        let directory = tempfile::tempdir().unwrap();
        let uploads = Uploads::open(directory.path(), None).unwrap().of(&Project::default());
        let ([used, unused, broken], chunk) = ([(); 3].map(|()| Id::random()), || Ok(Bytes::from("tar")));
        for key in [&used, &unused] {
            uploads.put(key, None, stream::iter([chunk()])).await.unwrap();
            fs::File::open(uploads.path(key)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            assert!(uploads.has(&used).await.unwrap());
        }
        let breaking = stream::iter([chunk(), Err(ErrorKind::UnexpectedEof.into())]);
        assert!(matches!(uploads.put(&broken, None, breaking).await, Err(Error::Invalid(_))));
        assert!(matches!(uploads.put(&broken, Some(u64::MAX), stream::empty()).await, Err(Error::TooLarge)));

        Uploads::open(directory.path(), None).unwrap();
        let left: Vec<_> =
            fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(left, [uploads.path(&used)]);
    }
}
