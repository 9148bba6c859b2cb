//! Packs files into a tar stream.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tar::{Builder, EntryType, Header};
use tokio::io::DuplexStream;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::paths::at;

pub(super) const CHUNK: usize = 128 << 10;

pub type Chunks = BoxStream<'static, io::Result<Bytes>>;
pub type Output = io::BufWriter<SyncIoBridge<DuplexStream>>;

/// The paths to pack, each with its name in the archive.
type Sources = Vec<(PathBuf, PathBuf)>;

/// Packs `source` as the stream is read. Devices, sockets and pipes are left out.
pub fn stream(source: PathBuf) -> Chunks {
    stream_with(vec![(source, ".".into())], |_, _, _| Ok(true))
}

/// `before` is called with each path and its name in the archive. It may add entries, and returns whether to pack the
/// path too.
pub fn stream_with(
    sources: Sources,
    before: impl FnMut(&mut Builder<Output>, &Path, &Path) -> io::Result<bool> + Send + 'static,
) -> Chunks {
    piped(move |output| pack(sources, output, before))
}

/// Runs `write` on a thread that may block, and streams what it writes. If it fails, the stream ends in its error.
pub fn piped(write: impl FnOnce(Output) -> io::Result<()> + Send + 'static) -> Chunks {
    let (writer, reader) = tokio::io::duplex(CHUNK);
    let output = io::BufWriter::with_capacity(CHUNK, SyncIoBridge::new(writer));
    let writing = tokio::task::spawn_blocking(move || write(output));
    let outcome = futures_util::stream::once(async { writing.await?.map(|()| Bytes::new()) });
    ReaderStream::with_capacity(reader, CHUNK).chain(outcome).boxed()
}

/// Like [`stream_with`], on the calling thread.
pub fn pack<W: Write>(
    sources: Sources,
    output: W,
    before: impl FnMut(&mut Builder<W>, &Path, &Path) -> io::Result<bool>,
) -> io::Result<()> {
    pack_all(sources, output, None, before)
}

/// Packs everything. `owner` is a user and a group, which take the place of each file's own.
pub fn pack_as(owner: Option<(u64, u64)>, sources: Sources, output: impl Write) -> io::Result<()> {
    pack_all(sources, output, owner, |_, _, _| Ok(true))
}

fn pack_all<W: Write>(
    mut pending: Sources,
    output: W,
    owner: Option<(u64, u64)>,
    mut before: impl FnMut(&mut Builder<W>, &Path, &Path) -> io::Result<bool>,
) -> io::Result<()> {
    let mut builder = Builder::new(output);
    let mut first_names = HashMap::new();
    pending.reverse();
    while let Some((path, name)) = pending.pop() {
        if !before(&mut builder, &path, &name).map_err(|error| at(&path, error))? {
            continue;
        }
        let packed = pack_one(&mut builder, &path, &name, owner, &mut first_names);
        for child in packed.map_err(|error| at(&path, error))? {
            pending.push((path.join(&child), name.join(child)));
        }
    }
    builder.into_inner()?.flush()
}

/// Packs one entry. If it is a directory, returns the names in it.
fn pack_one(
    builder: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    owner: Option<(u64, u64)>,
    first_names: &mut HashMap<(u64, u64), PathBuf>,
) -> io::Result<Vec<std::ffi::OsString>> {
    let file = path.symlink_metadata()?;
    let mut header = Header::new_gnu();
    header.set_metadata(&file);
    header.set_mode(file.mode() & 0o7777);
    if let Some((user, group)) = owner {
        header.set_uid(user);
        header.set_gid(group);
    }
    if file.is_dir() {
        builder.append_data(&mut header, name, io::empty())?;
        return fs::read_dir(path)?.map(|child| Ok(child?.file_name())).collect();
    } else if file.is_symlink() {
        builder.append_link(&mut header, name, path.read_link()?)?;
    } else if let Some(first) = first_names.get(&(file.dev(), file.ino())) {
        header.set_entry_type(EntryType::Link);
        header.set_size(0);
        builder.append_link(&mut header, name, first)?;
    } else if file.is_file() {
        let mut content = File::open(path)?.take(file.len());
        builder.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            let message = "it is shorter than its size says: copy it when nothing changes it";
            return Err(io::Error::other(message));
        }
        if file.nlink() > 1 {
            first_names.insert((file.dev(), file.ino()), name.into());
        }
    }
    Ok(Vec::new())
}
