//! A log of a writable layer's extents, from which the next process rebuilds the layer's index after a crash. It is
//! never synced, because a writable layer is useless once the host, and with it the VM, has gone down.

use std::io;
use std::os::unix::fs::FileExt;

use tempfile::NamedTempFile;

use crate::extent::Extent;
use crate::field;

/// The size of an entry: an extent's start, its end, and its position in the layer's file (0 for zeros).
const ENTRY: usize = 24;

pub(crate) struct Journal {
    file: NamedTempFile,
    /// The end of the last complete entry. The next entry overwrites a torn one.
    end: u64,
}

impl Journal {
    /// Also returns the extents that `file` holds already, oldest first.
    pub(crate) fn open(file: NamedTempFile) -> io::Result<(Self, Vec<Extent>)> {
        let extent = |entry: &[u8]| {
            let [start, end, place] = [0, 8, 16].map(|at| u64::from_le_bytes(field(entry, at)));
            Extent { start, end, stored_at: (place != 0).then_some(place) }
        };
        let extents: Vec<_> = std::fs::read(file.path())?.chunks_exact(ENTRY).map(extent).collect();
        Ok((Self { file, end: (extents.len() * ENTRY) as u64 }, extents))
    }

    /// The extents' bytes must be in the layer's file already.
    pub(crate) fn add(&mut self, extents: &[Extent]) -> io::Result<()> {
        let fields = extents.iter().flat_map(|it| [it.start, it.end, it.stored_at.unwrap_or(0)]);
        let entries: Vec<u8> = fields.flat_map(u64::to_le_bytes).collect();
        let file = self.file.as_file();
        // The entries that did fit must go, because the layer will use their places for other sectors.
        file.write_all_at(&entries, self.end).inspect_err(|_| drop(file.set_len(self.end)))?;
        self.end += entries.len() as u64;
        Ok(())
    }
}
