//! Unix sockets at paths of any length.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use super::procfs::path_in;

pub async fn connect(socket: &Path) -> io::Result<tokio::net::UnixStream> {
    let (_directory, short) = shorten(socket)?;
    tokio::net::UnixStream::connect(short).await
}

pub fn connect_blocking(socket: &Path) -> io::Result<UnixStream> {
    let (_directory, short) = shorten(socket)?;
    UnixStream::connect(short)
}

/// Listens on `socket`, replacing any file that a dead process left there.
pub fn listen(socket: &Path) -> io::Result<UnixListener> {
    let (_directory, short) = shorten(socket)?;
    let _ = std::fs::remove_file(&short);
    UnixListener::bind(short)
}

/// A socket's address holds only 107 bytes, so this opens its directory and returns a path through that descriptor.
fn shorten(socket: &Path) -> io::Result<(File, PathBuf)> {
    let (parent, name) = socket.parent().zip(socket.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let directory = File::open(parent)?;
    let short = path_in(&directory, name);
    Ok((directory, short))
}
