//! Formats an empty disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use aenv_layer::WritableLayer;
use rustix::fs::SeekFrom;

/// A sealed writable layer that holds an empty ext4 filesystem.
pub(super) fn format_disk(size: u64, scratch: &Path) -> io::Result<WritableLayer> {
    let sparse = tempfile::NamedTempFile::new_in(scratch)?;
    sparse.as_file().set_len(size)?;
    let mut mkfs = aenv_host::tool("mkfs.ext4");
    mkfs.args(["-q", "-F", "-b", "4096", "-I", "256", "-m", "0"]);
    mkfs.args(["-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard"]);
    aenv_host::run(mkfs.arg(sparse.path()))?;
    let mut layer = WritableLayer::create(scratch)?;
    copy_data(sparse.as_file(), &mut layer)?;
    layer.seal(size)?;
    Ok(layer)
}

/// Copies all but the file's holes.
fn copy_data(file: &File, layer: &mut WritableLayer) -> io::Result<()> {
    let mut offset = 0;
    loop {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            start => start?,
        };
        let length = (rustix::fs::seek(file, SeekFrom::Hole(offset))? - offset).min(1 << 20);
        let mut chunk = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        file.read_exact_at(&mut chunk, offset)?;
        layer.write_at(&chunk, offset)?;
        offset += length;
    }
}
