//! An attachment: the image, disk and memory devices of one VM.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use aenv_host::{Mapping, Run};
use aenv_store::in_parallel;
use aenv_types::{Added, LayerId};

use crate::content::Content;
use crate::fuse::Exported;
use crate::lock;
use crate::recovery::{Places, RecordFile};
use crate::spill_root::SpillRoot;
use crate::ublk::Device;
use crate::wire::{Fault, Files, Layers, Sealed, Severity};
use crate::writable_stack::WritableStack;

/// One thread compares pages while the other writes. A file takes one write at a time, so more would only wait.
const COPIERS: usize = 2;
const RUNS_AT_ONCE: usize = 32;

pub(crate) enum Outlet {
    Ublk(Device),
    Fuse(Exported),
}

pub(crate) struct Export {
    pub(crate) content: Content,
    pub(crate) outlet: Outlet,
}

impl Export {
    pub(crate) fn path(&self) -> &Path {
        match &self.outlet {
            Outlet::Ublk(device) => &device.path,
            Outlet::Fuse(file) => &file.path,
        }
    }

    fn place(&self) -> u64 {
        match &self.outlet {
            Outlet::Ublk(device) => device.number.into(),
            Outlet::Fuse(file) => file.inode,
        }
    }
}

impl Drop for Export {
    /// Fails the waiting requests first, because a device cannot be removed while it has any.
    fn drop(&mut self) {
        self.content.close();
    }
}

/// An export that other VMs may use too. Failures from before this VM was attached do not count against it.
pub(crate) struct Share {
    pub(crate) export: Arc<Export>,
    earlier_failures: u64,
}

impl From<Arc<Export>> for Share {
    fn from(export: Arc<Export>) -> Self {
        Self { earlier_failures: export.content.failures().0, export }
    }
}

pub(crate) struct Attachment {
    pub(crate) record_file: Arc<RecordFile>,
    pub(crate) disk: WritableStack,
    pub(crate) memory: WritableStack,
    pub(crate) image_drive: Share,
    pub(crate) disk_drive: Export,
    pub(crate) memory_file: Share,
    pub(crate) memory_file_layers: Vec<LayerId>,
    pub(crate) changes_file: Export,
    /// Serialises the steps of captures, since a client that died may have left one running.
    pub(crate) capturing: Mutex<()>,
    pub(crate) spill_root: SpillRoot,
    /// How much has been spilled since the last capture. The next capture reports it as added.
    pub(crate) spilled_bytes: AtomicU64,
}

impl Attachment {
    pub(crate) fn files(&self) -> Files {
        let [image, disk, memory, changes] = self.exports().map(|export| export.path().into());
        Files { image, disk, memory, changes, overlay: None, takes_dumps: true }
    }

    pub(crate) fn places(&self) -> Places {
        let [image, disk, memory, changes] = self.exports().map(Export::place);
        Places { is_ublk: matches!(self.disk_drive.outlet, Outlet::Ublk(_)), image, disk, memory, changes }
    }

    /// Returns the most severe fault, if any request has failed for good.
    pub(crate) fn fault(&self) -> Option<Fault> {
        let fault = |severity, name, export: &Export, earlier| {
            let (count, cause) = export.content.failures();
            (count > earlier).then(|| Fault { severity, count, cause: format!("on its {name}, {cause}") })
        };
        let (image, memory) = (&self.image_drive, &self.memory_file);
        fault(Severity::Fatal, "disk", &self.disk_drive, 0)
            .or_else(|| fault(Severity::Possible, "memory", &memory.export, memory.earlier_failures))
            .or_else(|| fault(Severity::Possible, "image", &image.export, image.earlier_failures))
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.exports().iter().any(|export| export.content.is_stalled())
    }

    pub(crate) fn copy_changes(&self, memory: &Mapping) -> io::Result<()> {
        let _turn = lock(&self.capturing);
        let changes = &self.changes_file.content;
        in_parallel(memory.written()?.chunks(RUNS_AT_ONCE), COPIERS, |runs| {
            let mut buffer = vec![0; Run::LONGEST];
            runs.iter()
                .try_for_each(|run| changes.write_differing(memory.read(*run, &mut buffer)?, run.offset))
        })
    }

    pub(crate) fn move_dump(&self, path: &Path) -> io::Result<()> {
        let _turn = lock(&self.capturing);
        crate::dump::move_pages(path, &self.changes_file.content)
    }

    pub(crate) fn seal(&self) -> io::Result<Sealed> {
        let _turn = lock(&self.capturing);
        // With ublk, the host's page cache acknowledges a write early, so the guest may not know that one was lost.
        if let Some(Fault { severity: Severity::Fatal, cause, .. }) = self.fault() {
            return Err(io::Error::other(cause));
        }
        let (disk, disk_bytes) = self.seal_disk()?;
        let (memory, memory_bytes) =
            self.memory.seal(|now| self.record_file.update(|record| record.memory = now))?;
        let disk_bytes = disk_bytes + self.spilled_bytes.swap(0, Relaxed);
        Ok(Sealed { layers: Layers { disk, memory }, added: Added { disk_bytes, memory_bytes } })
    }

    /// Seals the disk's writable layer while the VM runs, and has it uploaded. Returns false if nothing was sealed.
    pub(crate) fn spill(&self) -> io::Result<bool> {
        // A capture that is under way seals the disk anyway, and a disk that has lost a write is about to be detached.
        let (Ok(_turn), (0, _)) = (self.capturing.try_lock(), self.disk_drive.content.failures()) else {
            return Ok(false);
        };
        self.spill_root.begin(|holder| self.record_file.update(|record| record.spill_root = Some(holder)))?;
        let (layers, bytes) = self.seal_disk()?;
        self.spilled_bytes.fetch_add(bytes, Relaxed);
        if bytes > 0 {
            self.spill_root.hold(layers)?;
        }
        Ok(bytes > 0)
    }

    pub(crate) fn renew_spill_root(&self) -> io::Result<()> {
        self.spill_root.hold(self.disk.layers())
    }

    /// Frees the VM's own devices, even while a step of a capture still uses them. The VMM must have been killed.
    pub(crate) fn close(&self) {
        self.record_file.close();
        self.disk_drive.content.close();
        self.changes_file.content.close();
        self.spill_root.end();
    }

    fn seal_disk(&self) -> io::Result<(Vec<LayerId>, u64)> {
        self.disk.seal(|now| self.record_file.update(|record| record.disk = now))
    }

    fn exports(&self) -> [&Export; 4] {
        [&self.image_drive.export, &self.disk_drive, &self.memory_file.export, &self.changes_file]
    }
}
