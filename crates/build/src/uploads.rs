//! The tars that steps copy from. They are only ever opened in a guest.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use aenv_catalog::Project;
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

const LARGEST: u64 = 10 << 30;

#[derive(Clone)]
pub struct Uploads {
    directory: PathBuf,
}

/// One project's. Clients choose the keys, so the same key in another project is another file.
pub struct ProjectUploads {
    all: Uploads,
    project: Project,
}

impl Uploads {
    pub fn open(directory: &Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        sweep(directory)?;
        Ok(Self { directory: directory.into() })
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
    pub fn has(&self, key: &Id) -> io::Result<bool> {
        match fs::File::open(self.path(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            file => file?.set_modified(SystemTime::now()).map(|()| true),
        }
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
        Ok(tokio::task::spawn_blocking(keep).await.map_err(io::Error::other)??)
    }

    pub(crate) async fn read(&self, key: &Id) -> anyhow::Result<ReaderStream<File>> {
        let file = File::open(self.path(key)).await;
        Ok(chunks(file.context("its files were not uploaded, or have expired: upload them and build again")?))
    }

    fn path(&self, key: &Id) -> PathBuf {
        let name = Id::derived(&[self.project.as_str().as_bytes(), key.as_str().as_bytes()]);
        self.all.directory.join(name.as_str())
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
        let uploads = Uploads::open(directory.path()).unwrap().of(&Project::default());
        let ([used, unused, broken], chunk) = ([(); 3].map(|()| Id::random()), || Ok(Bytes::from("tar")));
        for key in [&used, &unused] {
            uploads.put(key, None, stream::iter([chunk()])).await.unwrap();
            fs::File::open(uploads.path(key)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            assert!(uploads.has(&used).unwrap());
        }
        let breaking = stream::iter([chunk(), Err(ErrorKind::UnexpectedEof.into())]);
        assert!(matches!(uploads.put(&broken, None, breaking).await, Err(Error::Invalid(_))));
        assert!(matches!(uploads.put(&broken, Some(u64::MAX), stream::empty()).await, Err(Error::TooLarge)));

        Uploads::open(directory.path()).unwrap();
        let left: Vec<_> =
            fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(left, [uploads.path(&used)]);
    }
}
