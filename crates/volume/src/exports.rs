//! Which VM has which volumes, and what they share.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use aenv_image::ForeignBlobs;
use aenv_layer::Stack;
use aenv_process::{Mapping, Run};
use aenv_store::{Added, Id, LayerFile, Placement, in_parallel};

use crate::budget::Budget;
use crate::compaction::Compactor;
use crate::content::Content;
use crate::fuse::{Directory, Exported};
use crate::growing::{Growing, stack};
use crate::ublk::{Device, Ublk};
use crate::wire::{Attach, DiskExport, Files, Layers, Sealed, Status};
use crate::{DRIVE_SIZE, lock};

/// One reads and compares while the other writes. A file takes one write at a time, so more would only wait.
const COPIERS: usize = 2;
const RUNS_AT_ONCE: usize = 32;

enum Drive {
    Ublk(Device),
    Fuse(Exported),
}

impl Drive {
    fn path(&self) -> &Path {
        match self {
            Self::Ublk(device) => device.path(),
            Self::Fuse(file) => file.path(),
        }
    }
}

/// Values that last while someone uses them.
struct Shared<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K: Eq + std::hash::Hash, V> Shared<K, V> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get_or_make(&self, key: K, make: impl FnOnce() -> io::Result<Arc<V>>) -> io::Result<Arc<V>> {
        if let Some(value) = lock(&self.0).get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        // Unlocked, because it may wait for the store. If two make the same, the first wins.
        let made = make()?;
        let mut values = lock(&self.0);
        let value = values.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| made.clone());
        values.retain(|_, value| value.strong_count() > 0);
        values.insert(key, Arc::downgrade(&value));
        Ok(value)
    }
}

struct Attachment {
    disk: Growing,
    memory: Growing,
    image_drive: Arc<Drive>,
    disk_drive: Drive,
    memory_file: Arc<Exported>,
    changes_file: Exported,
}

pub(crate) struct Exports {
    compactor: Arc<Compactor>,
    pub(crate) budget: Arc<Budget>,
    foreign: ForeignBlobs,
    files: Directory,
    ublk: Option<Ublk>,
    attachments: Mutex<HashMap<Id, Arc<Attachment>>>,
    stacks: Shared<Vec<Id>, Stack>,
    images: Shared<Vec<Placement>, Drive>,
    /// The page cache is per file, so restores of one snapshot share pages by sharing this.
    memories: Shared<(Vec<Id>, u64), Exported>,
    kept_memories: Mutex<HashMap<PathBuf, Arc<Exported>>>,
}

impl Exports {
    pub(crate) fn new(
        compactor: Compactor,
        foreign: ForeignBlobs,
        files: Directory,
        ublk: Option<Ublk>,
    ) -> Self {
        let (stacks, images, memories) = (Shared::new(), Shared::new(), Shared::new());
        Self {
            budget: compactor.budget.clone(),
            compactor: Arc::new(compactor),
            foreign,
            files,
            ublk,
            attachments: Mutex::default(),
            stacks,
            images,
            memories,
            kept_memories: Mutex::default(),
        }
    }

    pub(crate) fn status(&self) -> Status {
        let export = if self.ublk.is_some() { DiskExport::Ublk } else { DiskExport::Fuse };
        let owners = lock(&self.attachments).keys().cloned().collect();
        Status {
            export,
            owners,
            cache: self.compactor.layers.report(),
            draft_bytes: self.budget.draft_bytes(),
        }
    }

    pub(crate) fn attach(&self, owner: Id, request: Attach) -> io::Result<Files> {
        let Attach { image, layers, disk_size, memory_size, keep_memory } = request;
        let image_drive = self
            .images
            .get_or_make(image.clone(), || self.drive(Content::Image(self.image(&image)?)).map(Arc::new))?;
        let disk = self.growing(layers.disk, disk_size, &self.budget.drafts)?;
        let memory = self.growing(layers.memory.clone(), memory_size, &self.budget.passing)?;
        let attachment = Attachment {
            image_drive,
            disk_drive: self.drive(Content::Disk(disk.volume.clone(), self.budget.clone()))?,
            memory_file: self.memories.get_or_make((layers.memory, memory_size), || {
                Ok(Arc::new(self.files.export(Content::Memory(memory.volume.sealed()), memory_size)))
            })?,
            changes_file: self
                .files
                .export(Content::Changes(memory.volume.clone(), self.budget.clone()), memory_size),
            disk,
            memory,
        };
        let files = Files {
            image: attachment.image_drive.path().into(),
            disk: attachment.disk_drive.path().into(),
            memory: attachment.memory_file.path().into(),
            changes: attachment.changes_file.path().into(),
        };
        if keep_memory {
            lock(&self.kept_memories).insert(files.memory.clone(), attachment.memory_file.clone());
        }
        let _replaced = lock(&self.attachments).insert(owner, Arc::new(attachment));
        Ok(files)
    }

    pub(crate) fn copy_changes(&self, owner: &Id, memory: &Mapping) -> io::Result<()> {
        let changes = Content::Changes(self.attachment(owner)?.memory.volume.clone(), self.budget.clone());
        in_parallel(memory.written()?.chunks(RUNS_AT_ONCE), COPIERS, |runs| {
            let mut buffer = vec![0; Run::LONGEST];
            runs.iter().try_for_each(|run| changes.write(memory.read(*run, &mut buffer)?, run.offset))
        })
    }

    pub(crate) fn seal(&self, owner: &Id) -> io::Result<Sealed> {
        let attachment = self.attachment(owner)?;
        if matches!(&attachment.disk_drive, Drive::Ublk(device) if device.has_lost_writes()) {
            return Err(io::Error::other(
                "a write to the sandbox's disk was lost; check the host's free space",
            ));
        }
        let ((disk, disk_bytes), (memory, memory_bytes)) =
            (self.seal_one(&attachment.disk)?, self.seal_one(&attachment.memory)?);
        Ok(Sealed { layers: Layers { disk, memory }, added: Added { disk_bytes, memory_bytes } })
    }

    pub(crate) fn detach(&self, owner: &Id) {
        let attachment = lock(&self.attachments).remove(owner);
        // After the lock, because removing a device is slow.
        drop(attachment);
        self.compactor.prune();
    }

    fn attachment(&self, owner: &Id) -> io::Result<Arc<Attachment>> {
        let attachment = lock(&self.attachments).get(owner).cloned();
        attachment.ok_or_else(|| io::Error::other(format!("{owner} has no volumes")))
    }

    fn seal_one(&self, growing: &Growing) -> io::Result<(Vec<Id>, u64)> {
        let (layers, added) = growing.seal(&self.compactor)?;
        // A fork's children ask for this very stack next.
        self.stacks.get_or_make(layers.clone(), || Ok(growing.volume.sealed()))?;
        Ok((layers, added))
    }

    fn growing(&self, layers: Vec<Id>, size: u64, drafts: &Path) -> io::Result<Growing> {
        let files: Vec<_> = layers.iter().map(|id| self.compactor.layers.file(id, None)).collect();
        let lower = self.stacks.get_or_make(layers, || {
            warmed(&files.iter().map(|file| (file.clone(), 0)).collect::<Vec<_>>())
        })?;
        Ok(Growing::new(files, lower, size, drafts, &self.compactor))
    }

    fn image(&self, placements: &[Placement]) -> io::Result<Arc<Stack>> {
        let mut placed = Vec::new();
        for Placement { layer, offset, foreign } in placements {
            let files = match foreign {
                Some(foreign) => {
                    self.foreign.files(&self.compactor.layers, foreign).map_err(io::Error::other)?
                }
                None => vec![self.compactor.layers.file(layer, None)],
            };
            placed.extend(files.into_iter().map(|file| (file, *offset)));
        }
        warmed(&placed)
    }

    fn drive(&self, content: Content) -> io::Result<Drive> {
        match &self.ublk {
            Some(ublk) => ublk.export(content).map(Drive::Ublk),
            None => Ok(Drive::Fuse(self.files.export(content, DRIVE_SIZE))),
        }
    }
}

/// A stack that a guest is about to read.
fn warmed(placed: &[(Arc<LayerFile>, u64)]) -> io::Result<Arc<Stack>> {
    let stack = stack(placed.iter().map(|(file, offset)| (file, *offset)))?;
    placed.iter().for_each(|(file, _)| file.warm());
    Ok(stack)
}
