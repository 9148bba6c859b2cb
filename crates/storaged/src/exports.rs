//! Which VM has which volumes, and what they share.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_image::ForeignBlobs;
use aenv_layer::Stack;
use aenv_store::{LayerFile, is_outage};
use aenv_sync::InUse;
use aenv_types::{Id, Placement};

use crate::attachment::{Attachment, Export, Outlet};
use crate::budget::Budget;
use crate::compaction::Compactor;
use crate::content::{Content, Kind};
use crate::fuse::Mount;
use crate::growing::Growing;
use crate::ledger::{Entry, Ledger, Places, Progress};
use crate::spill::SpillRoot;
use crate::stacks::{self, Placed};
use crate::ublk::Ublk;
use crate::wire::{Attach, DiskExport, Fault, Files, Harm, Sealed, Status};
use crate::{DRIVE_SIZE, STALL_TIMEOUT, lock};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Exports {
    pub(crate) compactor: Arc<Compactor>,
    pub(crate) budget: Arc<Budget>,
    registry_image: ForeignBlobs,
    pub(crate) mount: Mount,
    pub(crate) ublk: Option<Ublk>,
    /// A directory.
    ledgers: PathBuf,
    /// Or why a predecessor's could not be taken over.
    attachments: Mutex<HashMap<Id, Result<Arc<Attachment>, String>>>,
    stacks: InUse<Vec<Id>, Stack>,
    images: InUse<Vec<Placement>, Stack>,
    /// By their places. An earlier release gave all the VMs of an image one drive.
    inherited_image_drives: InUse<(bool, u64), Export>,
    /// The page cache is per file, so restores of one snapshot share pages by sharing this.
    memories: InUse<(Vec<Id>, u64), Export>,
    kept_memories: Mutex<HashMap<Vec<Id>, Arc<Export>>>,
}

impl Exports {
    pub(crate) fn new(
        compactor: Compactor,
        registry_image: ForeignBlobs,
        mount: Mount,
        ublk: Option<Ublk>,
        ledgers: PathBuf,
    ) -> Self {
        let (stacks, images, memories) = (InUse::default(), InUse::default(), InUse::default());
        Self {
            budget: compactor.budget.clone(),
            compactor: Arc::new(compactor),
            registry_image,
            mount,
            ublk,
            ledgers,
            attachments: Mutex::default(),
            stacks,
            images,
            inherited_image_drives: InUse::default(),
            memories,
            kept_memories: Mutex::default(),
        }
    }

    pub(crate) fn status(&self) -> Status {
        let export = if self.ublk.is_some() { DiskExport::Ublk } else { DiskExport::Fuse };
        let owners = lock(&self.attachments).keys().cloned().collect();
        let (mut cache, workers) = (self.compactor.layers.report(), self.mount.workers());
        cache.waits += workers.shared_fetches();
        let draft_bytes = self.budget.draft_bytes();
        Status { export, owners, cache, draft_bytes, pending_requests: workers.pending() }
    }

    pub(crate) fn faults(&self) -> HashMap<Id, Fault> {
        let attachments = lock(&self.attachments);
        attachments.iter().filter_map(|(owner, own)| Some((owner.clone(), fault_of(own)?))).collect()
    }

    /// It may wait for the store, and by then `is_wanted` may say that the client has gone on to other things.
    pub(crate) fn attach(
        &self,
        owner: Id,
        request: Attach,
        is_wanted: impl Fn() -> bool,
    ) -> io::Result<Files> {
        let began = Instant::now();
        let attachment = loop {
            match self.open(&owner, Entry::new(request.clone())) {
                Err(error) if is_outage(&error) && began.elapsed() < STALL_TIMEOUT && is_wanted() => {
                    std::thread::sleep(RETRY_INTERVAL);
                }
                outcome => break Arc::new(outcome?),
            }
        };
        let mut attachments = lock(&self.attachments);
        if !is_wanted() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        attachment.ledger.amend(|entry| entry.places = Some(attachment.places()))?;
        let replaced = attachments.insert(owner, Ok(attachment.clone()));
        drop(attachments);
        replaced.into_iter().flatten().for_each(|old| old.close());
        Ok(attachment.files())
    }

    /// Serves a predecessor's volumes where it did. Returns those places, unless they are lost.
    pub(crate) fn take_over(&self, owner: Id, entry: io::Result<Entry>) -> Option<Places> {
        let attachment = entry.and_then(|entry| self.open(&owner, entry)).map(Arc::new).map_err(|error| {
            tracing::error!("cannot take over the volumes of {owner}: {error}");
            format!("the volume server died, and its successor could not take over: {error}")
        });
        let places = attachment.as_ref().ok().map(|attachment| attachment.places());
        lock(&self.attachments).insert(owner, attachment);
        places
    }

    pub(crate) fn seal(&self, owner: &Id) -> io::Result<Sealed> {
        let attachment = self.attachment(owner)?;
        let sealed = attachment.seal(&self.compactor)?;
        // A fork's children ask for these very stacks next.
        for (layers, own) in
            [(&sealed.layers.disk, &attachment.disk), (&sealed.layers.memory, &attachment.memory)]
        {
            self.stacks.get_or(layers.clone(), || own.volume.sealed());
        }
        Ok(sealed)
    }

    pub(crate) fn spill(&self, attachment: &Attachment) -> io::Result<bool> {
        attachment.spill(&self.compactor)
    }

    pub(crate) fn all(&self) -> Vec<Arc<Attachment>> {
        lock(&self.attachments).values().flatten().cloned().collect()
    }

    pub(crate) fn detach(&self, owner: &Id) {
        // Dropped after the lock, because removing a device is slow.
        let Some(attachment) = lock(&self.attachments).remove(owner) else { return };
        attachment.iter().for_each(|attachment| attachment.close());
        let _ = std::fs::remove_file(self.ledgers.join(owner.as_str()));
        drop(attachment);
        self.compactor.prune();
    }

    pub(crate) fn keep_only_memories(&self, stacks: &[Vec<Id>]) {
        lock(&self.kept_memories).retain(|layers, _| stacks.contains(layers));
    }

    pub(crate) fn attachment(&self, owner: &Id) -> io::Result<Arc<Attachment>> {
        let attachment = lock(&self.attachments).get(owner).cloned();
        attachment.unwrap_or_else(|| Err(format!("{owner} has no volumes"))).map_err(io::Error::other)
    }

    fn open(&self, owner: &Id, entry: Entry) -> io::Result<Attachment> {
        let ledger = Arc::new(Ledger::new(self.ledgers.join(owner.as_str()), entry.clone()));
        let Entry { request: Attach { image, layers, disk_size, memory_size, keep_memory }, places, .. } =
            entry;
        let budget = || self.budget.clone();
        let drive = |kind, place: fn(Places) -> u64| {
            let is_ublk = places.is_none_or(|places| places.is_ublk);
            self.export(kind, DRIVE_SIZE, self.ublk.as_ref().filter(|_| is_ublk), places.map(place))
        };
        let file = |kind, place: fn(Places) -> u64| self.export(kind, memory_size, None, places.map(place));

        // A predecessor's VMs run already, and must not wait for a store that only some of them need.
        let open = |placed: Placed| match places {
            Some(_) => Ok(stacks::deferred(placed)),
            None => stacks::open_and_warm(&placed),
        };
        let stack = |layers: &[Id]| {
            let files = self.files(layers);
            let stack = self.stacks.get_or_try(layers.to_vec(), || open(stacks::at_start(&files)))?;
            io::Result::Ok((files, stack))
        };
        let growing = |Progress { layers, draft }, size, drafts: &Path| {
            let (files, lower) = stack(&layers)?;
            Growing::open(files, lower, size, (drafts, draft), &self.compactor)
        };

        let disk = growing(entry.disk, disk_size, &self.budget.drafts)?;
        let memory = growing(entry.memory, memory_size, &self.budget.passing)?;
        let image = self.images.get_or_try(image.clone(), || open(self.image_files(&image)?))?;
        // Each VM has a drive of its own, because reads that wait fill a ublk device's queue.
        let image_drive = || drive(Kind::Image(image), |places| places.image).map(Arc::new);
        let image_drive = match places {
            Some(own) => self.inherited_image_drives.get_or_try((own.is_ublk, own.image), image_drive)?,
            None => image_drive()?,
        };
        let memory_file = self.memories.get_or_try((layers.memory.clone(), memory_size), || {
            file(Kind::Memory(stack(&layers.memory)?.1), |places| places.memory).map(Arc::new)
        })?;
        if keep_memory {
            lock(&self.kept_memories).insert(layers.memory.clone(), memory_file.clone());
        }
        Ok(Attachment {
            image_drive: image_drive.into(),
            disk_drive: drive(Kind::Disk(disk.volume.clone(), budget(), ledger.clone()), |places| {
                places.disk
            })?,
            memory_file: memory_file.into(),
            changes_file: file(Kind::Changes(memory.volume.clone(), budget()), |places| places.changes)?,
            ledger,
            disk,
            memory,
            capturing: Mutex::default(),
            spill_root: SpillRoot::new(self.compactor.store.clone(), entry.spill_root),
            spilled_bytes: 0.into(),
        })
    }

    fn files(&self, layers: &[Id]) -> Vec<Arc<LayerFile>> {
        layers.iter().map(|id| self.compactor.layers.file(id, None)).collect()
    }

    fn image_files(&self, placements: &[Placement]) -> io::Result<Placed> {
        let mut placed = Vec::new();
        for Placement { layer, offset, registry_image } in placements {
            let files = match registry_image {
                Some(registry_image) => self
                    .registry_image
                    .files(&self.compactor.layers, registry_image)
                    .map_err(io::Error::other)?,
                None => vec![self.compactor.layers.file(layer, None)],
            };
            placed.extend(files.into_iter().map(|file| (file, *offset)));
        }
        Ok(placed)
    }

    /// With `place`, where a predecessor had it.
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

fn fault_of(attachment: &Result<Arc<Attachment>, String>) -> Option<Fault> {
    match attachment {
        Ok(attachment) => attachment.fault(),
        Err(cause) => Some(Fault { harm: Harm::Fatal, count: 1, cause: cause.clone() }),
    }
}
