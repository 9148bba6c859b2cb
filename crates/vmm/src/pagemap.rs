//! Finds the pages that a process has written through a private file mapping: they are no longer the file's.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const PAGE: u64 = 4096;
const PAGES_AT_ONCE: usize = 256;
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

struct Mapping {
    start: u64,
    end: u64,
    file_offset: u64,
}

/// Copies the pages of `mapped` that `process`, a directory in `/proc`, has ever written to their places in `target`.
pub(crate) fn copy_written_pages(process: &Path, mapped: &Path, target: &Path) -> Result<()> {
    let (pagemap, memory) = (File::open(process.join("pagemap"))?, File::open(process.join("mem"))?);
    let target = File::options().write(true).open(target)?;
    for mapping in mappings(process, mapped)? {
        for window in (mapping.start..mapping.end).step_by(PAGES_AT_ONCE << 12) {
            let mut entries = vec![0; 8 * usize::try_from((mapping.end - window) / PAGE)?.min(PAGES_AT_ONCE)];
            pagemap.read_exact_at(&mut entries, window / PAGE * 8)?;
            let mut address = window;
            for run in entries.as_chunks().0.chunk_by(|a, b| is_written(a) == is_written(b)) {
                if is_written(&run[0]) {
                    let mut pages = vec![0; run.len() << 12];
                    memory.read_exact_at(&mut pages, address).context("read guest memory")?;
                    target
                        .write_all_at(&pages, mapping.file_offset + address - mapping.start)
                        .context("store guest memory")?;
                }
                address += run.len() as u64 * PAGE;
            }
        }
    }
    Ok(())
}

fn is_written(entry: &[u8; 8]) -> bool {
    let flags = u64::from_ne_bytes(*entry);
    flags & (PRESENT | SWAPPED) != 0 && flags & FILE_BACKED == 0
}

fn mappings(process: &Path, mapped: &Path) -> Result<Vec<Mapping>> {
    let file = mapped.metadata()?;
    let device = format!("{:02x}:{:02x}", rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
    let parse = |line: &str| {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let [range, _, offset, its_device, inode] = *line.split(' ').collect::<Vec<_>>().first_chunk()?;
        let (start, end) =
            range.split_once('-').filter(|_| its_device == device && inode.parse() == Ok(file.ino()))?;
        Some(Mapping { start: hex(start)?, end: hex(end)?, file_offset: hex(offset)? })
    };
    let mappings: Vec<_> =
        String::from_utf8_lossy(&fs::read(process.join("maps"))?).lines().filter_map(parse).collect();
    let total: u64 = mappings.iter().map(|mapping| mapping.end - mapping.start).sum();
    ensure!(total == file.len(), "{total} of the guest's {} bytes of memory are mapped", file.len());
    Ok(mappings)
}
