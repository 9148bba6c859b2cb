//! The tar wrapper that lets a layer pass through registries as an ordinary one.

use std::io;
use std::sync::Arc;

use crate::source::Window;
use crate::{Source, damaged};

const BLOCK: u64 = 512;

/// Returns the archive's only member, or `blob` itself if it is not a tar archive.
pub(crate) fn unwrap(blob: Arc<dyn Source>) -> io::Result<Arc<dyn Source>> {
    let first = blob.read_range(0, BLOCK.min(blob.size()))?;
    if first.len() as u64 != BLOCK || &first[257..262] != b"ustar" {
        return Ok(blob);
    }
    let header = tar::Header::from_byte_slice(&first);
    let (start, size) = if header.entry_type().is_pax_local_extensions() {
        // The member's own header says zero; only the PAX record has the size.
        let records = blob.read_range(BLOCK, header.entry_size().map_err(damaged)?.min(BLOCK))?;
        let size = tar::PaxExtensions::new(&records)
            .flatten()
            .find(|record| record.key_bytes() == b"size")
            .and_then(|record| record.value().ok()?.parse().ok());
        (3 * BLOCK, size.ok_or_else(|| damaged("its tar wrapper gives no size"))?)
    } else {
        (BLOCK, header.entry_size().map_err(damaged)?)
    };
    Ok(Arc::new(Window::new(blob, start, size)?))
}
