//! Converts OCI layers to stored EROFS layers, and assembles those into an image.

mod budget;
mod changeset;
mod erofs;
mod repair;
mod sparse;
mod tar_stream;
mod tree;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aenv_layer::{Codec, Layer, Source, Stack};
use aenv_store::{Cache, Conversion, Layers, Shelf, Store};
use aenv_types::{Id, Image, ImageLayer, LayerId};

use self::budget::{Budget, MAX_MEMORY, Meter, hash_entry};
use self::erofs::{Metadata, Writer};
use self::tree::{Body, Directory, Leaf, Node};
use crate::digest::Hashing;
use crate::{Digest, Error, Recipe, Result, compression};

/// Part of every conversion's ID. Changing it causes all layers to be converted again.
const CONVERSION: &[u8] = b"erofs 1";

/// A converter's methods block. It shares one budget of CPUs and memory with its clones.
#[derive(Clone)]
pub struct Converter {
    store: Store,
    scratch: PathBuf,
    owner: Option<String>,
    budget: Arc<Budget>,
}

impl Converter {
    pub fn new(store: Store, scratch: &Path) -> Self {
        Self::with_max_memory(store, scratch, MAX_MEMORY)
    }

    /// A converter that refuses a layer or an image whose names and attributes take more than `bytes` of memory.
    pub fn with_max_memory(store: Store, scratch: &Path, bytes: usize) -> Self {
        Self { store, scratch: scratch.into(), owner: None, budget: Budget::new(bytes).into() }
    }

    /// A converter that sees only `owner`'s layers, because knowing a digest is no proof of having the content.
    #[must_use]
    pub fn owned_by(&self, owner: Option<&str>) -> Self {
        Self { owner: owner.map(Into::into), ..self.clone() }
    }

    pub fn has(&self, digest: &Digest) -> Result<bool> {
        Ok(self.store.conversion(&self.conversion_id(digest))?.is_some())
    }

    /// The stored layer that `digest` was converted to, if any.
    pub fn layer(&self, digest: &Digest) -> Result<Option<ImageLayer>> {
        let id = self.conversion_id(digest);
        Ok(self.store.conversion(&id)?.map(|conversion| image_layer(&id, &conversion)))
    }

    /// Returns a reader of layers that has a temporary cache of its own.
    pub fn reader(&self) -> Result<Arc<Layers>> {
        Ok(Layers::new(self.store.clone(), Cache::temporary(&self.scratch)?, Duration::from_secs(10), None))
    }

    /// A file with no name, to hold a layer until it is converted.
    pub fn scratch_file(&self) -> Result<File> {
        Ok(tempfile::tempfile_in(&self.scratch)?)
    }

    /// Converts and stores a layer. Nothing is stored unless the layer is whole and matches `digest`.
    ///
    /// Other conversions may wait for this one, so `blob` must be on this host: see [`Self::scratch_file`].
    pub fn convert(&self, digest: &Digest, blob: impl Read) -> Result<()> {
        let slot = self.budget.slot(&self.owner)?;
        let mut meter = slot.meter();
        let mut blob = Hashing::new(blob);
        let mut writer = Writer::create(&self.scratch)?;
        let tree = compression::decompress(&mut blob).map_err(Error::damaged).and_then(|mut tar| {
            let tree = changeset::read(&mut tar, &mut writer, &mut meter)?;
            // Read to the end, so that the decompressor verifies its checksum.
            std::io::copy(&mut tar, &mut std::io::sink()).map_err(Error::damaged)?;
            Ok(tree)
        });
        // If the layer is damaged, a digest mismatch is a clearer error than whatever the parser found.
        if matches!(tree, Ok(_) | Err(Error::Invalid(_))) {
            digest.expect(&blob.finish()?, "a layer")?;
        }
        let tree = tree?;
        let may_need_repair = repair::may_need_repair(&tree);
        let hides_all_below = tree.opaque;
        writer.write_tree(tree, &mut meter)?;
        drop(meter);
        let conversion = Conversion { may_need_repair, hides_all_below, ..self.put(&writer.seal()?)? };
        Ok(self.store.put_conversion(&self.conversion_id(digest), &conversion)?)
    }

    /// Makes an image of layers that have been converted.
    pub fn assemble(&self, recipe: &Recipe) -> Result<Image> {
        recipe.check()?;
        let mut layers = Vec::new();
        let mut may_need_repair = false;
        let mut visible_from = 0;
        for digest in &recipe.layers {
            let id = self.conversion_id(digest);
            let missing = || Error::Invalid(format!("the layer {digest} is missing: upload it first"));
            let conversion = self.store.conversion(&id)?.ok_or_else(missing)?;
            may_need_repair |= conversion.may_need_repair;
            if conversion.hides_all_below {
                visible_from = layers.len();
            }
            layers.push(image_layer(&id, &conversion));
        }
        if may_need_repair {
            layers.extend(self.repair_layer(&layers)?);
        }
        Ok(Image {
            layers: layers.split_off(visible_from),
            defaults: recipe.config.defaults(),
            ..Image::default()
        })
    }

    fn conversion_id(&self, digest: &Digest) -> Id {
        Id::derived_for(self.owner.as_deref(), &[CONVERSION, digest.hex().as_bytes()])
    }

    fn repair_layer(&self, layers: &[ImageLayer]) -> Result<Option<ImageLayer>> {
        let inputs: Vec<_> =
            layers.iter().map(|layer| layer.id.as_str().as_bytes()).chain([&b"repair 1"[..]]).collect();
        let id = Id::derived(&inputs);
        if let Some(earlier) = self.store.conversion(&id)? {
            return Ok(Some(image_layer(&id, &earlier)));
        }
        let reader = self.reader()?;
        let open = |layer: &ImageLayer| Ok(Stack::default().with(&reader.file(&layer.id, None).layer()?, 0));
        let filesystems = layers.iter().map(open).collect::<Result<Vec<_>>>()?;
        let fetch = |filesystem: &Stack| Ok(Metadata::fetch(filesystem, &self.scratch)?);
        let metadata = filesystems.iter().map(fetch).collect::<Result<Vec<_>>>()?;

        // Only this part takes a slot. What comes before and after it may wait for the store.
        let mut writer = Writer::create(&self.scratch)?;
        let copies = {
            let slot = self.budget.slot(&self.owner)?;
            let meter = &mut slot.meter();
            let Some(mut tree) = repair::repair(&metadata, meter)? else { return Ok(None) };
            let mut copies = Copies::default();
            copies.allocate(&mut tree, &mut writer, meter)?;
            writer.write_tree(tree, meter)?;
            copies.pending
        };
        for Content { layer, from, to, size } in copies {
            let mut offset = u64::from(from) * erofs::BLOCK;
            writer.write(to, size, |buffer| {
                filesystems[layer].read_at(buffer, offset)?;
                offset += buffer.len() as u64;
                Ok(())
            })?;
        }
        let conversion = self.put(&writer.seal()?)?;
        self.store.put_conversion(&id, &conversion)?;
        Ok(Some(image_layer(&id, &conversion)))
    }

    /// Stores `layer` under a new ID, so that a collection that is deleting an earlier copy cannot delete this one.
    fn put(&self, layer: &Layer) -> Result<Conversion> {
        let id = LayerId::random();
        self.store.put_with(Shelf::Layers, &id, |file| {
            aenv_layer::compress(layer.file(), Codec::Lz4, BufWriter::with_capacity(1 << 20, file))
        })?;
        Ok(Conversion { layer: Some(id), size: layer.disk_size(), ..Conversion::default() })
    }
}

fn image_layer(id: &Id, conversion: &Conversion) -> ImageLayer {
    ImageLayer {
        id: conversion.layer(id),
        size: conversion.size,
        registry_image: None,
        added: None,
        kind: Default::default(),
    }
}

/// File content to copy from block `from` of the image's layer number `layer` to block `to` of the repair layer.
struct Content {
    layer: usize,
    from: u32,
    to: u32,
    size: u64,
}

#[derive(Default)]
struct Copies {
    pending: Vec<Content>,
    /// The copies by their source's layer and block, so that hard links share one copy.
    leaves: HashMap<(usize, u32), Rc<Leaf>>,
}

impl Copies {
    /// Gives the files of `directory` their own blocks in `writer`.
    fn allocate(&mut self, directory: &mut Directory, writer: &mut Writer, meter: &mut Meter) -> Result<()> {
        for node in directory.children.values_mut() {
            if let Node::Directory(child) = node {
                self.allocate(child, writer, meter)?;
            } else if let Node::Leaf(leaf) = node
                && let Body::File { layer, block: from, size: size @ 1.. } = leaf.body
            {
                if let Some(copy) = self.leaves.get(&(layer, from)) {
                    *leaf = copy.clone();
                    continue;
                }
                meter.charge(2 * size_of::<Content>() + hash_entry::<(usize, u32), Rc<Leaf>>())?;
                let to = writer.allocate(size)?;
                *leaf = Leaf::new(leaf.attributes.clone(), Body::File { layer, block: to, size }, meter)?;
                self.pending.push(Content { layer, from, to, size });
                self.leaves.insert((layer, from), leaf.clone());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
