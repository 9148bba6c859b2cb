//! The durable part of the store, which outlives any host: a directory or an S3 bucket.

mod directory;
mod s3;

use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use aenv_types::Id;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Shelf, about, document, found};

/// How many requests for small objects are in flight when all must be read.
pub(crate) const REQUESTS_AT_ONCE: usize = 16;

/// A part of an object.
pub struct Piece {
    pub start: u64,
    pub bytes: Bytes,
    /// The size of the whole object.
    pub size: u64,
}

pub(crate) struct Object {
    pub(crate) name: String,
    pub(crate) size: u64,
    /// AWS dates an object that went up in parts from the start of its upload.
    pub(crate) modified: SystemTime,
}

pub(crate) type Listing<'a> = Box<dyn Iterator<Item = io::Result<Object>> + Send + 'a>;
pub(crate) type Content<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

/// A key is a shelf, a slash and a name. An object that is missing is `NotFound`.
pub(crate) trait Bucket: Send + Sync {
    fn get(&self, key: &str) -> io::Result<Bytes>;
    /// The range may reach past the end.
    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Piece>;
    /// Replaces the object atomically. When this returns, the object is durable.
    fn put(&self, key: &str, content: Content<'_>) -> io::Result<()>;
    /// Like [`Self::put`], for content that may be very large. It has about `size` bytes at most.
    fn put_large(&self, key: &str, _size: u64, content: Content<'_>) -> io::Result<()> {
        self.put(key, content)
    }
    /// Aborts the multipart upload whose record on [`Shelf::Multiparts`] has this name.
    fn abort_upload(&self, _name: &str) -> io::Result<()> {
        Ok(())
    }
    fn delete(&self, key: &str) -> io::Result<()>;
    /// Lists a shelf in any order, using bounded memory.
    fn list(&self, shelf: &str) -> Listing<'_>;
    /// The bucket's directory, if it is on the home's own filesystem, where a cache would gain nothing.
    fn local(&self) -> Option<&PathBuf>;
}

impl dyn Bucket + '_ {
    pub(crate) fn is_remote(&self) -> bool {
        self.local().is_none()
    }

    /// Skips names that are not IDs: those are temporary files, of a write that is under way or whose writer died.
    pub(crate) fn ids(&self, shelf: Shelf) -> impl Iterator<Item = io::Result<Id>> + Send {
        self.list(shelf.name()).filter_map(|object| object.map(|it| it.name.try_into().ok()).transpose())
    }

    pub(crate) fn size(&self, shelf: Shelf, id: &Id) -> io::Result<u64> {
        Ok(self.read(&shelf.key(id), 0..1)?.size)
    }

    pub(crate) fn document<T: DeserializeOwned>(&self, shelf: Shelf, id: &Id) -> io::Result<Option<T>> {
        found(self.fetch(&shelf.key(id), |bytes| document::decode(&bytes)))
    }

    pub(crate) fn put_document(&self, shelf: Shelf, id: &Id, document: &impl Serialize) -> io::Result<()> {
        let bytes = document::encode(document)?;
        self.put(&shelf.key(id), &|output| output.write_all(&bytes))
    }

    /// Reads and decompresses a VMM's state. One from a remote bucket must have checksums.
    pub(crate) fn state(&self, id: &Id) -> io::Result<Bytes> {
        self.fetch(&Shelf::States.key(id), |bytes| {
            let state = aenv_layer::unwrap(Arc::new(bytes.to_vec()))?;
            if self.is_remote() && !state.has_checksums {
                return Err(io::Error::new(ErrorKind::InvalidData, "it is damaged"));
            }
            Ok(state.file.read_range(0, state.file.size())?.into())
        })
    }

    /// Gets an object and parses it with `open`. A corrupt one is fetched again, in case it was damaged in transit.
    pub(crate) fn fetch<T>(&self, key: &str, open: impl Fn(Bytes) -> io::Result<T>) -> io::Result<T> {
        aenv_layer::trying_again(|| self.is_remote(), || self.get(key).and_then(&open))
            .map_err(|error| about(format!("the store's {key}"), &error))
    }
}

/// `location` is a directory or `s3://BUCKET/PREFIX`.
pub(crate) fn open(location: &str, staging: &Path) -> io::Result<Arc<dyn Bucket>> {
    match location.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => Ok(Arc::new(s3::S3::open(rest)?)),
        Some(_) => {
            Err(io::Error::other("that kind of store is unknown: name a directory or s3://BUCKET/PREFIX"))
        }
        None => Ok(Arc::new(directory::Directory::open(location.as_ref(), staging)?)),
    }
}
