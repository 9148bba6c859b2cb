//! What a VM starts from: a snapshot, and the images that are added to a template when a sandbox is created.
//! Adding an image only lengthens the manifest, and the guest stacks the layers.

use std::time::Duration;

use aenv_types::{Id, ImageLayer, ManifestId, Placing, Snapshot};

use crate::error::{Error, Result};

pub const MAX_ADDITIONS: usize = 16;
/// A drive has 255 partitions, and the kernel's modules take one.
const MAX_LAYERS: usize = 254;
const MAX_PATH: usize = 1024;

pub struct Addition {
    /// The first layer says where the image shows.
    layers: Vec<ImageLayer>,
}

impl Addition {
    /// `image` is the manifest of what its user calls `name`. Its root is to show at `path`.
    pub fn new(name: &str, image: Snapshot, path: &str) -> Result<Self> {
        let mut layers = image.image.layers;
        if !image.disk.is_empty() || image.memory.is_some() || layers.iter().any(|it| it.added.is_some()) {
            return Err(Error::Invalid(format!(
                "{name:?} is a build or a snapshot, and a layer must be an image: make it one with `aenv snapshot export`"
            )));
        }
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if path.len() > MAX_PATH || path.contains('\0') || parts.contains(&"..") {
            return Err(Error::Invalid(format!(
                "a layer cannot be at {path:?}: give a path without `..`, of up to {MAX_PATH} bytes"
            )));
        }
        if let Some(lowest) = layers.first_mut() {
            lowest.added = Some(Placing { path: format!("/{}", parts.join("/")), id: Id::random() });
        }
        Ok(Self { layers })
    }
}

/// All that decides which files it shows, and where.
pub(crate) fn content_of(layer: &ImageLayer) -> [&str; 2] {
    [layer.id.as_str(), layer.added.as_ref().map_or("", |placing| &placing.path)]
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
}

impl Source {
    /// `snapshot` is the content of the template's `manifest`.
    pub fn template(manifest: &ManifestId, snapshot: Snapshot, additions: Vec<Addition>) -> Result<Self> {
        let cache_key = snapshot.memory.is_none().then(|| cache_key(manifest, &additions));
        Ok(Self {
            cache_key,
            is_derived: !additions.is_empty(),
            snapshot: stack(snapshot, additions)?,
            slept: None,
            is_private: false,
        })
    }
}

impl From<Snapshot> for Source {
    fn from(snapshot: Snapshot) -> Self {
        Self { snapshot, cache_key: None, is_derived: false, slept: None, is_private: false }
    }
}

/// It is the same for all sandboxes that start with the same files.
fn cache_key(template: &ManifestId, additions: &[Addition]) -> Id {
    let layers = additions.iter().flat_map(|addition| &addition.layers);
    let parts = layers.flat_map(content_of);
    Id::derived(&parts.chain([template.as_str()]).map(str::as_bytes).collect::<Vec<_>>())
}

fn stack(mut template: Snapshot, additions: Vec<Addition>) -> Result<Snapshot> {
    if additions.is_empty() {
        return Ok(template);
    }
    if template.memory.is_some() {
        return Err(Error::Invalid(
            "layers cannot be added to a snapshot that holds running processes: take one with memory=false \
             (`--no-memory`)"
                .into(),
        ));
    }
    let image = &mut template.image;
    image.layers.extend(additions.into_iter().flat_map(|addition| addition.layers));
    let top = image.placements(None).pop().zip(image.layers.last());
    let end = top.map(|(place, layer)| place.offset.saturating_add(layer.size));
    if image.layers.len() > MAX_LAYERS || end > Some(aenv_storaged::DRIVE_SIZE) {
        return Err(Error::Invalid(format!(
            "with those added, the image is over the limit of {MAX_LAYERS} layers or 1 TiB: add fewer"
        )));
    }
    Ok(template)
}
