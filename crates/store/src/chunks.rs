//! The pieces of volumes' files, and volumes' journals. They go straight to the bucket, because an `fsync` waits for them.
//!
//! A chunk is a version, a CRC-32C of the content, and the content. It never changes.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::SystemTime;

use aenv_types::Id;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bucket::REQUESTS_AT_ONCE;
use crate::metadata_cache::MetadataCache;
use crate::{Shelf, Store, in_parallel};

const VERSION: u8 = 1;
const HEADER_SIZE: usize = 5;

pub struct Chunks {
    store: Store,
    /// Only for a remote bucket.
    cache: Option<MetadataCache>,
}

impl Chunks {
    pub fn new(store: Store, (directory, max_bytes): (PathBuf, u64)) -> Self {
        Self { cache: store.is_remote().then(|| MetadataCache::of_size(directory, max_bytes)), store }
    }

    pub fn put(&self, id: &Id, content: &[u8]) -> io::Result<()> {
        if !self.store.is_remote() && !self.has_room() {
            return Err(io::Error::new(ErrorKind::StorageFull, "the server's disk is nearly full"));
        }
        let header = header(content);
        self.store.bucket().put(&Shelf::Chunks.key(id), &|output| {
            output.write_all(&header).and_then(|()| output.write_all(content))
        })?;
        self.keep(id, content);
        Ok(())
    }

    pub fn get(&self, id: &Id) -> io::Result<Bytes> {
        if let Some(content) =
            self.cache.as_ref().and_then(|cache| cache.get(id).inspect(|_| cache.touch(id)))
        {
            return Ok(content);
        }
        let open = |object: Bytes| match object.split_at_checked(HEADER_SIZE) {
            Some((start, content)) if start == header(content) => Ok(object.slice(HEADER_SIZE..)),
            _ => Err(io::Error::new(ErrorKind::InvalidData, "it is damaged")),
        };
        self.store.bucket().fetch(&Shelf::Chunks.key(id), open).inspect(|content| self.keep(id, content))
    }

    pub fn delete(&self, ids: Vec<Id>) -> io::Result<()> {
        self.delete_from(Shelf::Chunks, ids)
    }

    /// Copies the first of each pair to the second.
    pub fn copy(&self, pairs: Vec<(Id, Id)>) -> io::Result<()> {
        in_parallel(pairs, REQUESTS_AT_ONCE, |(from, to)| self.put(&to, &self.get(&from)?))
    }

    /// Whether the bucket would outlast this host.
    pub fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    pub fn put_journal(&self, id: &Id, part: &impl Serialize) -> io::Result<()> {
        self.store.bucket().put_document(Shelf::Journals, id, part)
    }

    pub fn journal<T: DeserializeOwned>(&self, id: &Id) -> io::Result<Option<T>> {
        self.store.bucket().document(Shelf::Journals, id)
    }

    pub fn journal_ids(&self) -> io::Result<Vec<Id>> {
        self.store.ids(Shelf::Journals).collect()
    }

    pub fn delete_journals(&self, ids: Vec<Id>) -> io::Result<()> {
        self.delete_from(Shelf::Journals, ids)
    }

    fn delete_from(&self, shelf: Shelf, ids: Vec<Id>) -> io::Result<()> {
        in_parallel(ids, REQUESTS_AT_ONCE, |id| self.store.bucket().delete(&shelf.key(id)))
    }

    pub fn written_before(&self, time: SystemTime) -> impl Iterator<Item = io::Result<Id>> {
        self.store.bucket().list(Shelf::Chunks.name()).filter_map(move |object| {
            object.map(|it| it.name.try_into().ok().filter(|_| it.modified < time)).transpose()
        })
    }

    fn keep(&self, id: &Id, content: &[u8]) {
        self.cache.iter().filter(|_| self.has_room()).for_each(|cache| cache.put(id, content));
    }

    /// Pauses and captures need the home's disk more.
    fn has_room(&self) -> bool {
        let disk = self.store.staging_disk();
        disk.free > disk.reserve()
    }
}

fn header(content: &[u8]) -> [u8; HEADER_SIZE] {
    let [a, b, c, d] = crc32c::crc32c(content).to_le_bytes();
    [VERSION, a, b, c, d]
}
