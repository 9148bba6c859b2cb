//! A **dump** is a sparse file in a VMM's tmpfs, to which it has written its dirty pages.
//!
//! An idle guest dirties hundreds of scattered pages, and each would be a FUSE request of its own. Read from a dump,
//! they are stored with one write.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use aenv_layer::{PAGE, in_memory};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::content::{Content, MIN_COMPARED};

const BATCH: usize = 1 << 20;

/// Moves the pages of the dump at `path`, if there is one, to `changes`.
pub(crate) fn move_pages(path: &Path, changes: &Content) -> io::Result<()> {
    // A compromised VMM may have made the file a pipe.
    let dump = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && path.parent().is_some_and(Path::is_dir) => {
            return Ok(());
        }
        opened => opened?,
    };
    if !dump.metadata()?.is_file() {
        return Err(io::Error::other("the VMM's dump is not a file"));
    }
    let mut buffer = vec![0; BATCH];
    let mut next = next_run(&dump, 0)?;
    while next.is_some() {
        let mut free = &mut buffer[..];
        let mut scattered = Vec::new();
        while let Some(run) = next.clone().filter(|run| run.end - run.start <= free.len() as u64) {
            let pages;
            (pages, free) = free.split_at_mut(in_memory(run.end - run.start));
            dump.read_exact_at(pages, run.start)?;
            match pages.len() {
                ..MIN_COMPARED => scattered.push((run.start, &*pages)),
                _ => changes.write_differing(pages, run.start)?,
            }
            next = next_run(&dump, run.end)?;
        }
        changes.write_scattered(&scattered)?;
    }
    fs::remove_file(path)
}

/// The first written pages from `offset` on, up to a batch of them.
fn next_run(dump: &File, offset: u64) -> io::Result<Option<Range<u64>>> {
    let start = match seek(dump, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => return Ok(None),
        start => start?,
    };
    let end = seek(dump, SeekFrom::Hole(start))?.min(start + BATCH as u64);
    if start < end && start.is_multiple_of(PAGE) && end.is_multiple_of(PAGE) {
        return Ok(Some(start..end));
    }
    Err(io::Error::other("the VMM's dump holds a part of a page"))
}
