//! What a VM starts from, and the images that are added to it, at its start or later.
//! Adding an image only lengthens the manifest, and the guest stacks the layers.

use std::time::Duration;

use aenv_guest_protocol::control::{self, Partition};
use aenv_types::{Id, Image, ImageLayer, LayerKind, ManifestId, Placing, Shape, Snapshot};

use crate::error::{Error, Result};

pub const MAX_ADDITIONS: usize = 16;
/// A drive has 255 partitions, and the kernel's modules take one.
const MAX_LAYERS: usize = 254;
const MAX_PATH: usize = 1024;

#[derive(Clone)]
pub struct Addition {
    pub(crate) placing: Placing,
    layers: Vec<ImageLayer>,
}

impl Addition {
    /// `image` is the manifest of what its user calls `name`. Its root is to show at `path`.
    pub fn new(name: &str, image: Snapshot, path: &str) -> Result<Self> {
        let is_image = image.disk.is_empty() && image.memory.is_none();
        let is_from_scratch = image.image.layers.is_empty();
        let layers = layers_of(image).filter(|_| is_image || is_from_scratch).ok_or_else(|| {
            Error::Invalid(format!(
                "{name:?} is a build or a snapshot, and a layer must be an image or a build `FROM scratch`: make it an \
                 image with `aenv snapshot export`"
            ))
        })?;
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if path.len() > MAX_PATH || path.contains('\0') || parts.contains(&"..") {
            return Err(Error::Invalid(format!(
                "a layer cannot be at {path:?}: give a path without `..`, of up to {MAX_PATH} bytes"
            )));
        }
        Ok(Self {
            placing: Placing { path: Some(format!("/{}", parts.join("/"))), id: Id::random() },
            layers,
        })
    }

    /// An image for services. It may be a build, whose disk then becomes one more layer.
    pub fn for_services(name: &str, image: Snapshot) -> Result<Self> {
        let layers = layers_of(image).ok_or_else(|| {
            Error::Invalid(format!(
                "{name:?} has memory or added layers, so no service can run it: make it an image with `aenv snapshot export`"
            ))
        })?;
        if layers.is_empty() {
            return Err(Error::Invalid(format!("{name:?} has no files, so no service can run it")));
        }
        let id = Id::derived(&Vec::from_iter(layers.iter().map(|layer| layer.id.as_str().as_bytes())));
        Ok(Self { placing: Placing { path: None, id }, layers })
    }

    /// What the guest knows the image by.
    pub fn name(&self) -> &str {
        self.placing.id.as_str()
    }

    pub fn is_over_root(&self) -> bool {
        self.placing.path.as_deref() == Some("/")
    }

    /// Adds the layers to `snapshot`, unless it has them. Either way they get this addition's path.
    pub(crate) fn add_to(&self, snapshot: &mut Snapshot) -> Result<()> {
        let Snapshot { image, memory, .. } = snapshot;
        let is_it = |layer: &ImageLayer| layer.added.as_ref().is_some_and(|it| it.id == self.placing.id);
        let position = image.layers.iter().position(is_it).unwrap_or(image.layers.len());
        if position == image.layers.len() {
            memory.iter_mut().for_each(|memory| _ = memory.modules_at.get_or_insert(position));
            image.layers.extend_from_slice(&self.layers);
        }
        image.layers.iter_mut().skip(position).take(1).for_each(|it| it.added = Some(self.placing.clone()));
        let end = image.on_drive(memory.as_ref()).pop().map(|(offset, top)| offset.saturating_add(top.size));
        let count = image.layers.iter().filter(|layer| layer.kind != LayerKind::DiskChanges).count();
        if count > MAX_LAYERS || end > Some(aenv_storaged::DRIVE_SIZE) {
            return Err(Error::Invalid(format!(
                "with those added, the sandbox's images are over the limit of {MAX_LAYERS} layers or 1 TiB: add fewer, or start a new sandbox"
            )));
        }
        Ok(())
    }
}

/// A snapshot's files as layers, of which its disk is the last.
fn layers_of(snapshot: Snapshot) -> Option<Vec<ImageLayer>> {
    // The guest cannot replay a journal on this drive, so the disk must have been frozen when it was captured.
    let disk = snapshot.memory.map_or(Some(snapshot.disk), |memory| memory.disk_before_start)?;
    let mut layers = snapshot.image.layers;
    let kinds = [LayerKind::Disk].into_iter().chain(std::iter::repeat(LayerKind::DiskChanges));
    let size = snapshot.shape.disk_bytes();
    let layer = |(id, kind)| ImageLayer { id, size, registry_image: None, added: None, kind };
    layers.extend(disk.into_iter().zip(kinds).map(layer));
    layers.iter().all(|layer| layer.added.is_none()).then_some(layers)
}

/// What the guest is told of the layers on its drive, in the order of their offsets.
pub(crate) fn partitions(snapshot: &Snapshot) -> Vec<Partition> {
    let layers = snapshot.image.on_drive(snapshot.memory.as_ref()).into_iter();
    let partition = |(offset, layer): (u64, &ImageLayer)| Partition {
        offset,
        size: layer.size,
        filesystem: layer.registry_image.as_ref().map(|image| image.filesystem.clone()),
        is_disk: layer.kind == LayerKind::Disk,
        added: layer.added.clone().map(|it| control::Addition { path: it.path, name: it.id.to_string() }),
    };
    layers.filter(|(_, layer)| layer.kind != LayerKind::DiskChanges).map(partition).collect()
}

/// All that decides which files it shows, and where.
pub(crate) fn content_of(layer: &ImageLayer) -> [&str; 2] {
    [layer.id.as_str(), layer.added.as_ref().map_or("", |placing| placing.path.as_deref().unwrap_or("none"))]
}

/// What a VM is to be restored from.
#[derive(Clone, Debug)]
pub struct Source {
    pub snapshot: Snapshot,
    /// The key in the template memory cache, if the snapshot is a template that has no memory.
    pub cache_key: Option<Id>,
    /// If so, the store has no manifest of the snapshot yet.
    pub is_derived: bool,
    /// For how long the guest has slept since it was captured, if its clocks are to show that.
    pub slept: Option<Duration>,
    /// No other VM starts from this snapshot, as with a sandbox's own pause.
    pub is_private: bool,
    /// The guest did not answer when it was captured, so a restore does not wait long for it.
    pub was_stuck: bool,
}

impl Source {
    /// `snapshot` is the content of the template's `manifest`. If there are additions, it must have no memory.
    pub fn template(manifest: &ManifestId, snapshot: Snapshot, additions: Vec<Addition>) -> Result<Self> {
        // Services begin to start at the mount, and must do so anew in each sandbox.
        let is_cached = snapshot.memory.is_none() && !snapshot.image.has_services;
        let cache_key = is_cached.then(|| cache_key(manifest, &additions));
        Ok(Self {
            cache_key,
            is_derived: !additions.is_empty(),
            snapshot: stack(snapshot, additions)?,
            slept: None,
            is_private: false,
            was_stuck: false,
        })
    }

    /// An empty root, which services' images are to join.
    pub fn for_services(shape: Shape) -> Self {
        let snapshot = Snapshot {
            shape,
            image: Image { has_services: true, ..Image::default() },
            ..Snapshot::default()
        };
        Self { cache_key: Some(Id::derived(&[b"services"])), is_derived: true, ..snapshot.into() }
    }
}

impl From<Snapshot> for Source {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            snapshot,
            cache_key: None,
            is_derived: false,
            slept: None,
            is_private: false,
            was_stuck: false,
        }
    }
}

/// It is the same for all sandboxes that start with the same files.
fn cache_key(template: &ManifestId, additions: &[Addition]) -> Id {
    let parts = additions.iter().flat_map(|Addition { placing, layers }| {
        placing.path.as_deref().into_iter().chain(layers.iter().map(|layer| layer.id.as_str()))
    });
    Id::derived(&parts.chain([template.as_str()]).map(str::as_bytes).collect::<Vec<_>>())
}

fn stack(mut template: Snapshot, additions: Vec<Addition>) -> Result<Snapshot> {
    additions.iter().try_for_each(|addition| addition.add_to(&mut template))?;
    Ok(template)
}
