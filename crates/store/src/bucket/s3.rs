//! A bucket in S3, or in a server that speaks it.

mod failure;
mod profile;
mod settings;
mod upload;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt};

use self::failure::failure;
use self::settings::Settings;
use super::{Bucket, Content, Listing, Object, Piece};
use crate::Runner;

/// A read that receives nothing for this long is retried.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct S3 {
    reader: AmazonS3,
    writer: AmazonS3,
    prefix: Path,
    runner: Runner,
}

impl S3 {
    /// `location` is `BUCKET/PREFIX`.
    pub(super) fn open(location: &str) -> io::Result<Self> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let variable = |name: &str| {
            std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let settings = Settings::read(bucket, &variable)?;
        Ok(Self {
            reader: settings.client(|client| client.read_timeout(READ_TIMEOUT))?,
            writer: settings.client(|client| client.timeout(WRITE_TIMEOUT))?,
            prefix: Path::parse(prefix).map_err(io::Error::other)?,
            runner: Runner::new()?,
        })
    }

    fn path(&self, key: &str) -> Path {
        key.split('/').fold(self.prefix.clone(), Path::join)
    }

    fn fetch(&self, key: &str, range: Option<Range<u64>>) -> io::Result<Piece> {
        let (client, path) = (self.reader.clone(), self.path(key));
        self.runner.run(async move {
            let reply = client.get_opts(&path, GetOptions::new().with_range(range)).await.map_err(failure)?;
            let (start, size) = (reply.range.start, reply.meta.size);
            Ok(Piece { start, bytes: reply.bytes().await.map_err(failure)?, size })
        })
    }
}

impl Bucket for S3 {
    fn get(&self, key: &str) -> io::Result<Bytes> {
        self.fetch(key, None).map(|piece| piece.bytes)
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Piece> {
        self.fetch(key, Some(range))
    }

    fn put(&self, key: &str, content: Content<'_>) -> io::Result<()> {
        self.put_large(key, 0, content)
    }

    fn put_large(&self, key: &str, size: u64, content: Content<'_>) -> io::Result<()> {
        upload::put(self, key, size, content)
    }

    fn abort_upload(&self, name: &str) -> io::Result<()> {
        upload::abort(self, name)
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        let (client, path) = (self.writer.clone(), self.path(key));
        crate::found(self.runner.run(async move { client.delete(&path).await.map_err(failure) })).map(drop)
    }

    fn list(&self, shelf: &str) -> Listing<'_> {
        let mut pages = Some(self.writer.list(Some(&self.path(shelf))).ready_chunks(1000));
        let next_page = move || {
            let mut stream = pages.take()?;
            match self.runner.run(async move { Ok((stream.next().await, stream)) }) {
                Ok((page, stream)) => {
                    pages = Some(stream);
                    Some(page?.into_iter().map(|object| object.map_err(failure)).collect())
                }
                Err(error) => Some(vec![Err(error)]),
            }
        };
        Box::new(std::iter::from_fn(next_page).flatten().map(|object| {
            let object = object?;
            let name = object.location.filename().unwrap_or_default().into();
            Ok(Object { name, size: object.size, modified: object.last_modified.into() })
        }))
    }

    fn local(&self) -> Option<&PathBuf> {
        None
    }
}
