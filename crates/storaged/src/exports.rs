//! The registry of attachments, and of the stacks and files that VMs share.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_host::Pages;
use aenv_image::RegistryBlobs;
use aenv_layer::Stack;
use aenv_store::{Layers, is_outage};
use aenv_sync::InUse;
use aenv_types::{LayerId, Placement, VmId};
use backon::BlockingRetryable;

use crate::attachment::{Attachment, Export, Outlet};
use crate::budget::Budget;
use crate::compaction::Compactor;
use crate::content::{Content, Kind};
use crate::fuse::Mount;
use crate::memory_files::{MemoryFiles, read_overlay};
use crate::recovery::{Inherited, Places, RecordFile, RecoveryRecord, StackRecord};
use crate::spill_root::SpillRoot;
use crate::stacks::{self, Placed};
use crate::ublk::Ublk;
use crate::wire::{Attach, DiskExport, Fault, Files, Sealed, Severity, Status};
use crate::writable_stack::WritableStack;
use crate::{DRIVE_SIZE, STALL_TIMEOUT, lock};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Exports {
    pub(crate) layers: Arc<Layers>,
    pub(crate) compactor: Arc<Compactor>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) registry_blobs: RegistryBlobs,
    pub(crate) mount: Mount,
    pub(crate) ublk: Option<Ublk>,
    /// The directory of recovery records.
    pub(crate) records: PathBuf,
    pub(crate) memory_files: MemoryFiles,
    pub(crate) live: Live,
}

/// All that is open for VMs.
#[derive(Default)]
pub(crate) struct Live {
    /// Each VM's attachment, or the reason why it could not be recovered after a crash.
    attachments: Mutex<HashMap<VmId, Result<Arc<Attachment>, String>>>,
    stacks: InUse<Vec<LayerId>, Stack>,
    images: InUse<Vec<Placement>, Stack>,
    /// Recovered image drives, by place. The first release shared one drive between all the VMs of an image.
    inherited_image_drives: InUse<(bool, u64), Export>,
}

impl Exports {
    pub(crate) fn status(&self) -> Status {
        let export = if self.ublk.is_some() { DiskExport::Ublk } else { DiskExport::Fuse };
        let owners = lock(&self.live.attachments).keys().cloned().collect();
        let workers = self.mount.workers();
        let mut cache = self.layers.report();
        cache.waits += workers.fetches.shared();
        let unsealed_bytes = self.budget.unsealed_bytes();
        Status { export, owners, cache, unsealed_bytes, pending_requests: workers.pending() }
    }

    pub(crate) fn faults(&self) -> HashMap<VmId, Fault> {
        let fault_of = |attachment: &Result<Arc<Attachment>, String>| match attachment {
            Ok(attachment) => attachment.fault(),
            Err(cause) => Some(Fault { severity: Severity::Fatal, count: 1, cause: cause.clone() }),
        };
        let attachments = lock(&self.live.attachments);
        attachments.iter().filter_map(|(vm, own)| Some((vm.clone(), fault_of(own)?))).collect()
    }

    /// This may wait for the store. It gives up if `is_wanted` says that the client has hung up meanwhile.
    pub(crate) fn attach(
        &self,
        owner: VmId,
        request: Attach,
        takes_overlay: bool,
        is_wanted: impl Fn() -> bool,
    ) -> io::Result<(Files, Option<Pages>)> {
        let began = Instant::now();
        let open = || self.open_new(&owner, request.clone(), takes_overlay);
        let may_pass = |error: &io::Error| is_outage(error) && began.elapsed() < STALL_TIMEOUT && is_wanted();
        let (attachment, overlay) = open.retry(std::iter::repeat(RETRY_INTERVAL)).when(may_pass).call()?;
        let mut attachments = lock(&self.live.attachments);
        if !is_wanted() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        attachment.record_file.update(|record| record.places = Some(attachment.places()))?;
        let replaced = attachments.insert(owner, Ok(attachment.clone()));
        drop(attachments);
        self.memory_files.cache(&attachment.memory_file.export);
        replaced.into_iter().flatten().for_each(|old| old.close());
        let ranges = overlay.as_ref().map(|pages| pages.ranges.clone());
        Ok((Files { overlay: ranges, ..attachment.files() }, overlay))
    }

    /// Exports a previous daemon's devices where it had them. They are opened in turn, since two may share an export.
    pub(crate) fn recover(&self, inherited: Inherited) {
        for (owner, record) in inherited {
            let opened = record.and_then(|record| self.open(&owner, record));
            let attachment = opened.map(Arc::new).map_err(|error| {
                tracing::error!("cannot take over the devices of {owner}: {error}");
                format!("the storage daemon died, and its successor could not take over: {error}")
            });
            lock(&self.live.attachments).insert(owner, attachment);
        }
    }

    /// Call this after [`Self::recover`]. It also removes the ublk devices that were not recovered.
    pub(crate) fn start_answering(&self) -> io::Result<()> {
        let places = self.all().into_iter().map(|attachment| attachment.places());
        let devices = places.filter(|own| own.is_ublk).flat_map(|own| [own.image, own.disk]).collect();
        self.mount.start_answering();
        self.ublk.iter().try_for_each(|ublk| ublk.remove_all_but(&devices))
    }

    pub(crate) fn shut_down(&self) {
        self.status().owners.iter().for_each(|owner| self.detach(owner));
        self.mount.unmount();
    }

    pub(crate) fn seal(&self, owner: &VmId) -> io::Result<Sealed> {
        let attachment = self.attachment(owner)?;
        let sealed = attachment.seal()?;
        // Once a merge has replaced some of the file's layers, no resume of this sandbox can start from it.
        if sealed.layers.memory.starts_with(&attachment.memory_file_layers) {
            self.memory_files.cache(&attachment.memory_file.export);
        } else {
            self.memory_files.evict(&attachment.memory_file.export);
        }
        // A fork's children ask for these very stacks next.
        self.live.stacks.get_or(sealed.layers.disk.clone(), || attachment.disk.device().sealed());
        self.live.stacks.get_or(sealed.layers.memory.clone(), || attachment.memory.device().sealed());
        Ok(sealed)
    }

    /// Gives a running VM's image drive more layers. Returns the drive's path.
    pub(crate) fn extend_image(&self, owner: &VmId, image: Vec<Placement>) -> io::Result<PathBuf> {
        let attachment = self.attachment(owner)?;
        let drive = &attachment.image_drive.export;
        let (Kind::Image(current), 1) = (&drive.content.kind, Arc::strong_count(drive)) else {
            return Err(io::Error::other(
                "other sandboxes have the same drive: pause and resume this one first",
            ));
        };
        let stack = self
            .live
            .images
            .get_or_try(image.clone(), || stacks::open_and_warm(&self.image_files(&image)?))?;
        attachment.record_file.update(|record| record.request.image = image)?;
        *lock(current) = stack;
        Ok(drive.path().into())
    }

    pub(crate) fn all(&self) -> Vec<Arc<Attachment>> {
        lock(&self.live.attachments).values().flatten().cloned().collect()
    }

    pub(crate) fn detach(&self, owner: &VmId) {
        // The attachment is dropped outside the lock, because removing a device is slow.
        let Some(attachment) = lock(&self.live.attachments).remove(owner) else { return };
        attachment.iter().for_each(|attachment| attachment.close());
        let _ = std::fs::remove_file(self.records.join(owner.as_str()));
        drop(attachment);
        self.compactor.prune();
    }

    pub(crate) fn attachment(&self, owner: &VmId) -> io::Result<Arc<Attachment>> {
        let attachment = lock(&self.live.attachments).get(owner).cloned();
        attachment.unwrap_or_else(|| Err(format!("{owner} has no devices"))).map_err(io::Error::other)
    }

    fn open_new(
        &self,
        owner: &VmId,
        request: Attach,
        takes_overlay: bool,
    ) -> io::Result<(Arc<Attachment>, Option<Pages>)> {
        let layers = request.layers.memory.clone();
        let nearest = self.memory_files.nearest(&layers, request.memory_size).filter(|_| takes_overlay);
        let mut record = RecoveryRecord::new(request);
        let mut overlay = None;
        // The stack is held until the attachment has it.
        let _memory = match &nearest {
            Some((depth, file)) if let Kind::Memory(lower) = &file.content.kind => {
                let files: Vec<_> = layers[*depth..].iter().map(|id| self.layers.file(id, None)).collect();
                let upper = stacks::open_layers(&files)?;
                let stack = || upper.iter().fold(lower.clone(), |stack, layer| stack.with(layer, 0).into());
                let memory = self.live.stacks.get_or(layers.clone(), stack);
                overlay = read_overlay(&memory, lower, &upper, &files);
                match overlay {
                    Some(_) => record.request.layers.memory.truncate(*depth),
                    None => files.iter().for_each(|file| file.warm()),
                }
                Some(memory)
            }
            _ => None,
        };
        Ok((self.open(owner, record)?.into(), overlay))
    }

    fn open(&self, owner: &VmId, record: RecoveryRecord) -> io::Result<Attachment> {
        let record_file = Arc::new(RecordFile::new(self.records.join(owner.as_str()), record.clone()));
        let Attach { image, layers, disk_size, memory_size, keep_memory } = record.request;
        let places = record.places;
        let budget = || self.budget.clone();
        let drive = |kind, place: fn(Places) -> u64| {
            let is_ublk = places.is_none_or(|places| places.is_ublk);
            self.export(kind, DRIVE_SIZE, self.ublk.as_ref().filter(|_| is_ublk), places.map(place))
        };
        let file = |kind, place: fn(Places) -> u64| self.export(kind, memory_size, None, places.map(place));

        // Recovered VMs are running already, and must not all wait for a store that only some of them need.
        let open = |placed: Placed| match places {
            Some(_) => Ok(stacks::deferred(placed)),
            None => stacks::open_and_warm(&placed),
        };
        let stack = |layers: &[LayerId]| {
            let files: Vec<_> = layers.iter().map(|id| self.layers.file(id, None)).collect();
            let stack = self.live.stacks.get_or_try(layers.to_vec(), || open(stacks::at_start(&files)))?;
            io::Result::Ok((files, stack))
        };
        let writable_stack = |StackRecord { layers, writable }, size, directory: &Path| {
            let (files, lower) = stack(&layers)?;
            WritableStack::open(files, lower, size, (directory, writable), &self.layers, &self.compactor)
        };

        let disk = writable_stack(record.disk, disk_size, &self.budget.writable)?;
        let memory = writable_stack(record.memory, memory_size, &self.budget.passing)?;
        let image = self.live.images.get_or_try(image.clone(), || open(self.image_files(&image)?))?;
        // Each VM has a drive of its own, because reads that wait fill a ublk device's queue.
        let image_drive =
            || drive(Kind::Image(Mutex::new(image).into()), |places| places.image).map(Arc::new);
        let image_drive = match places {
            Some(own) => {
                self.live.inherited_image_drives.get_or_try((own.is_ublk, own.image), image_drive)?
            }
            None => image_drive()?,
        };
        let memory_file = self.memory_files.get_or_export(&layers.memory, memory_size, || {
            file(Kind::Memory(stack(&layers.memory)?.1), |places| places.memory)
        })?;
        if keep_memory {
            self.memory_files.keep(layers.memory.clone(), memory_file.clone());
        }
        let disk_content = Kind::Disk(disk.device().clone(), budget(), record_file.clone());
        Ok(Attachment {
            image_drive: image_drive.into(),
            disk_drive: drive(disk_content, |places| places.disk)?,
            memory_file: memory_file.into(),
            memory_file_layers: layers.memory,
            changes_file: file(Kind::Changes(memory.device().clone(), budget()), |places| places.changes)?,
            record_file,
            disk,
            memory,
            capturing: Mutex::default(),
            spill_root: SpillRoot::new(self.layers.store().clone(), record.spill_root),
            spilled_bytes: 0.into(),
        })
    }

    fn image_files(&self, placements: &[Placement]) -> io::Result<Placed> {
        let mut placed = Vec::new();
        for Placement { layer, offset, registry_image } in placements {
            let files = match registry_image {
                Some(image) => self.registry_blobs.files(&self.layers, image).map_err(io::Error::other)?,
                None => vec![self.layers.file(layer, None)],
            };
            placed.extend(files.into_iter().map(|file| (file, *offset)));
        }
        Ok(placed)
    }

    /// `place` is the inode or device number under which a previous daemon exported the same content.
    fn export(&self, kind: Kind, size: u64, ublk: Option<&Ublk>, place: Option<u64>) -> io::Result<Export> {
        let content = Content::from(kind);
        let outlet = match (ublk, place) {
            (Some(ublk), None) => Outlet::Ublk(ublk.export(content.clone())?),
            (Some(ublk), Some(number)) => {
                Outlet::Ublk(ublk.take_over(content.clone(), number.try_into().map_err(io::Error::other)?)?)
            }
            (None, inode) => Outlet::Fuse(self.mount.export(content.clone(), size, inode)),
        };
        Ok(Export { content, outlet })
    }
}

#[cfg(test)]
mod tests;
