//! Which VM has which volumes, and what they share.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use aenv_layer::{Source, Stack, Volume};
use aenv_store::{Id, Placement, Shelf, Store};

use crate::fuse::{Directory, Exported};
use crate::ublk::{Device, Ublk};
use crate::wire::{Attach, DiskExport, Files, Layers, Status};
use crate::{DRIVE_SIZE, lock};

/// What an export reads and writes.
#[derive(Clone)]
pub(crate) enum Content {
    Image(Arc<Stack>),
    Disk(Arc<Volume>),
    Memory(Arc<Stack>),
    Changes(Arc<Volume>),
}

impl Content {
    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::Image(stack) | Self::Memory(stack) => stack.read_at(buffer, offset),
            Self::Disk(volume) | Self::Changes(volume) => volume.read_at(buffer, offset),
        }
        .inspect_err(|error| tracing::error!("a read failed: {error}"))
    }

    pub(crate) fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        match self {
            Self::Image(_) | Self::Memory(_) => Err(rustix::io::Errno::ROFS.into()),
            Self::Disk(volume) => volume.write_at(data, offset),
            Self::Changes(volume) => volume.write_changes_at(data, offset),
        }
    }
}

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
        let mut values = lock(&self.0);
        if let Some(value) = values.get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let value = make()?;
        values.retain(|_, value| value.strong_count() > 0);
        values.insert(key, Arc::downgrade(&value));
        Ok(value)
    }
}

/// A writable volume and the IDs of its sealed layers.
struct Growing {
    volume: Arc<Volume>,
    layers: Mutex<Vec<Id>>,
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
    store: Store,
    drafts: PathBuf,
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
    pub(crate) fn new(store: Store, drafts: PathBuf, files: Directory, ublk: Option<Ublk>) -> Self {
        let (stacks, images, memories) = (Shared::new(), Shared::new(), Shared::new());
        Self {
            store,
            drafts,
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
        Status { export, owners: lock(&self.attachments).keys().cloned().collect() }
    }

    pub(crate) fn attach(&self, owner: Id, request: Attach) -> io::Result<Files> {
        let Attach { image, layers, disk_size, memory_size, keep_memory } = request;
        let image_drive = self.images.get_or_make(image.clone(), || {
            let stack = self.stack(image.iter().map(|placed| (&placed.layer, placed.offset)))?;
            self.drive(Content::Image(stack)).map(Arc::new)
        })?;
        let disk = self.growing(layers.disk, disk_size)?;
        let memory = self.growing(layers.memory.clone(), memory_size)?;
        let attachment = Attachment {
            image_drive,
            disk_drive: self.drive(Content::Disk(disk.volume.clone()))?,
            memory_file: self.memories.get_or_make((layers.memory, memory_size), || {
                Ok(Arc::new(self.files.export(Content::Memory(memory.volume.sealed()), memory_size)))
            })?,
            changes_file: self.files.export(Content::Changes(memory.volume.clone()), memory_size),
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

    pub(crate) fn seal(&self, owner: &Id) -> io::Result<Layers> {
        let attachment = lock(&self.attachments).get(owner).cloned();
        let attachment = attachment.ok_or_else(|| io::Error::other(format!("{owner} has no volumes")))?;
        if matches!(&attachment.disk_drive, Drive::Ublk(device) if device.has_lost_writes()) {
            return Err(io::Error::other(
                "a write to the sandbox's disk was lost; check the host's free space",
            ));
        }
        Ok(Layers { disk: self.seal_one(&attachment.disk)?, memory: self.seal_one(&attachment.memory)? })
    }

    pub(crate) fn detach(&self, owner: &Id) {
        // Bound, so that it drops after the lock: removing a device is slow.
        let _attachment = lock(&self.attachments).remove(owner);
    }

    fn seal_one(&self, growing: &Growing) -> io::Result<Vec<Id>> {
        let (mut layers, id) = (lock(&growing.layers), Id::random());
        if growing.volume.seal(|file| self.store.put_file(Shelf::Layers, &id, file))?.is_some() {
            layers.push(id);
            // A fork's children ask for this very stack next.
            self.stacks.get_or_make(layers.clone(), || Ok(growing.volume.sealed()))?;
        }
        Ok(layers.clone())
    }

    fn growing(&self, layers: Vec<Id>, size: u64) -> io::Result<Growing> {
        let lower =
            self.stacks.get_or_make(layers.clone(), || self.stack(layers.iter().map(|id| (id, 0))))?;
        Ok(Growing { volume: Arc::new(Volume::new(lower, size, &self.drafts)), layers: Mutex::new(layers) })
    }

    fn stack<'a>(&self, mut layers: impl Iterator<Item = (&'a Id, u64)>) -> io::Result<Arc<Stack>> {
        layers
            .try_fold(Stack::default(), |stack, (id, at)| Ok(stack.with(&self.store.layer(id)?, at)))
            .map(Arc::new)
    }

    fn drive(&self, content: Content) -> io::Result<Drive> {
        match &self.ublk {
            Some(ublk) => ublk.export(content).map(Drive::Ublk),
            None => Ok(Drive::Fuse(self.files.export(content, DRIVE_SIZE))),
        }
    }
}
