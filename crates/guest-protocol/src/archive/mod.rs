//! A file or a tree as one tar stream, with its modes, times and links. The image may have no `tar` of its own.
//!
//! The first entry is `.`, the thing itself: its name is the receiver's to choose, because the sender may be a guest.

mod pack;
mod unpack;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub use self::pack::{Output, stream, stream_with};
pub use self::unpack::{Unpacker, landing, set_times};

/// `GET` packs `?path=`. `PUT` unpacks to `?path=`, or to `&name=` within it if that is a directory.
pub const PATH: &str = "/aenv/v1/archive";
const CHUNK: usize = 128 << 10;

/// What to pack for `source`. If that is a link it is followed; the links within it are not.
pub fn resolve(source: &Path) -> io::Result<PathBuf> {
    refuse_special(source).and_then(|()| source.canonicalize()).map_err(|error| at(source, error))
}

fn refuse_special(path: &Path) -> io::Result<()> {
    match path.metadata() {
        Ok(file) if !file.is_file() && !file.is_dir() => Err(io::Error::new(
            ErrorKind::InvalidInput,
            "it is no file or directory: stream it with `aenv exec`",
        )),
        _ => Ok(()),
    }
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
