//! Images that are added to a template when a sandbox is created. Only a manifest is made: the guest stacks them.

use aenv_types::{Id, ImageLayer, Placing, Snapshot};

use crate::{Error, Result};

pub const MAX_ADDITIONS: usize = 16;
/// A drive has 255 partitions, and the kernel's modules take one.
const MAX_LAYERS: usize = 254;
const MAX_PATH: usize = 1024;

pub struct Addition {
    /// The first says where.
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

/// The same for all sandboxes that start alike.
pub(crate) fn name_of(template: &Id, additions: &[Addition]) -> Id {
    if additions.is_empty() {
        return template.clone();
    }
    let layers = additions.iter().flat_map(|addition| &addition.layers);
    let parts = layers.flat_map(content_of);
    Id::derived(&parts.chain([template.as_str()]).map(str::as_bytes).collect::<Vec<_>>())
}

pub(crate) fn stack(mut template: Snapshot, additions: Vec<Addition>) -> Result<Snapshot> {
    if additions.is_empty() {
        return Ok(template);
    }
    if template.memory.is_some() {
        return Err(Error::Invalid(
            "layers cannot be added to a template that holds running processes: use one with no start command, or a \
             snapshot with memory=false (`--no-memory`)"
                .into(),
        ));
    }
    let image = &mut template.image;
    image.layers.extend(additions.into_iter().flat_map(|addition| addition.layers));
    let end = image
        .placements(None)
        .pop()
        .zip(image.layers.last())
        .map(|(place, top)| place.offset.saturating_add(top.size));
    if image.layers.len() > MAX_LAYERS || end > Some(aenv_storaged::DRIVE_SIZE) {
        return Err(Error::Invalid(format!(
            "with those added, the image is over the limit of {MAX_LAYERS} layers or 1 TiB: add fewer"
        )));
    }
    Ok(template)
}
