//! Chooses and checks the paths at the two ends of a copy.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// The path to pack for `source`. A link is followed if it is `source` itself, but not if it is inside it.
pub fn resolve(source: &Path) -> io::Result<PathBuf> {
    refuse_special(source).and_then(|()| source.canonicalize()).map_err(|error| at(source, error))
}

pub(super) fn refuse_special(path: &Path) -> io::Result<()> {
    if path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir()) {
        let message = "it is no file or directory: stream it with `aenv exec`";
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(())
}

pub(super) fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Where `cp` would put a file called `name`. With no name, the content is merged into `destination`.
pub fn target_path(destination: &Path, name: Option<&OsStr>) -> PathBuf {
    if destination.is_dir() { destination.join(name.unwrap_or_default()) } else { destination.into() }
}
