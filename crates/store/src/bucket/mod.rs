//! The place that outlives a host.

mod directory;
mod s3;

use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

/// A part of an object.
pub struct Piece {
    pub start: u64,
    pub bytes: Bytes,
    /// The whole object's.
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
    /// When this returns the object is durable. It appears whole or not at all, in place of any other.
    fn put(&self, key: &str, content: Content<'_>) -> io::Result<()>;
    /// Frees the parts of an unfinished upload that has a record of this name on [`crate::Shelf::Multiparts`].
    fn abort_upload(&self, _name: &str) -> io::Result<()> {
        Ok(())
    }
    fn delete(&self, key: &str) -> io::Result<()>;
    /// In any order, and in bounded memory.
    fn list(&self, shelf: &str) -> Listing<'_>;
    /// Its directory, if that is as near as a cache would be.
    fn local(&self) -> Option<&PathBuf>;
}

/// `location` is a directory or `s3://BUCKET/PREFIX`.
pub(crate) fn open(location: &str, home: &Path) -> io::Result<Arc<dyn Bucket>> {
    match location.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => Ok(Arc::new(s3::S3::open(rest)?)),
        Some(_) => {
            Err(io::Error::other("that kind of store is unknown: name a directory or s3://BUCKET/PREFIX"))
        }
        None => Ok(Arc::new(directory::Directory::open(location.as_ref(), home)?)),
    }
}
