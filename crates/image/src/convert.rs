//! From OCI layers to stored layers, and from those to an image.

use std::collections::HashMap;
use std::io::{BufWriter, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aenv_layer::{Codec, Layer, Source, Stack};
use aenv_store::{Cache, Conversion, Id, Image, ImageLayer, Layers, Shelf, Store};

use crate::digest::Hashing;
use crate::erofs::{self, Writer};
use crate::tree::{Body, Directory, Leaf, Node};
use crate::{Digest, Error, Recipe, Result, changeset, compression, repair};

/// Part of every conversion's ID. Changing it has all layers converted afresh.
const CONVERSION: &[u8] = b"erofs 1";

/// Its methods block.
#[derive(Clone)]
pub struct Converter {
    store: Store,
    scratch: PathBuf,
    owner: Option<String>,
}

impl Converter {
    pub fn new(store: Store, scratch: &Path) -> Self {
        Self { store, scratch: scratch.into(), owner: None }
    }

    /// One that knows only the layers that were converted for `owner`. A digest is no proof of having the content.
    #[must_use]
    pub fn owned_by(&self, owner: Option<&str>) -> Self {
        Self { owner: owner.map(Into::into), ..self.clone() }
    }

    pub fn has(&self, digest: &Digest) -> Result<bool> {
        Ok(self.store.conversion(&self.conversion_id(digest))?.is_some())
    }

    /// What `digest` was converted to, if it was.
    pub fn layer(&self, digest: &Digest) -> Result<Option<ImageLayer>> {
        let id = self.conversion_id(digest);
        Ok(self.store.conversion(&id)?.map(|conversion| image_layer(&id, &conversion)))
    }

    /// Reads layers with a cache of its own, for one job.
    pub fn reader(&self) -> Result<Arc<Layers>> {
        Ok(Layers::new(self.store.clone(), Cache::temporary(&self.scratch)?, Duration::from_secs(10)))
    }

    /// Converts a layer as it streams by. Nothing is stored unless it is whole and matches `digest`.
    pub fn convert(&self, digest: &Digest, blob: impl Read) -> Result<()> {
        let mut blob = Hashing::new(blob);
        let mut writer = Writer::create(&self.scratch)?;
        let tree = compression::decompress(&mut blob).map_err(Error::damaged).and_then(|mut tar| {
            let tree = changeset::read(&mut tar, &mut writer)?;
            // The compression's own checksum comes last.
            std::io::copy(&mut tar, &mut std::io::sink()).map_err(Error::damaged)?;
            Ok(tree)
        });
        // A wrong digest explains damage better than the damage's symptom does.
        if matches!(tree, Ok(_) | Err(Error::Invalid(_))) {
            digest.expect(&blob.finish()?, "a layer")?;
        }
        let tree = tree?;
        let (may_need_repair, hides_all_below) = (repair::may_need_repair(&tree), tree.opaque);
        let conversion = Conversion { may_need_repair, hides_all_below, ..self.put(&writer.finish(tree)?)? };
        Ok(self.store.put_conversion(&self.conversion_id(digest), &conversion)?)
    }

    /// Makes an image of layers that have been converted.
    pub fn assemble(&self, recipe: &Recipe) -> Result<Image> {
        recipe.check()?;
        let (mut layers, mut may_need_repair, mut visible_from) = (Vec::new(), false, 0);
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
        Ok(Image { layers: layers.split_off(visible_from), defaults: recipe.config.defaults(), start: None })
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
        let trees = filesystems
            .iter()
            .enumerate()
            .map(|(index, filesystem)| Ok(erofs::read_tree(filesystem, index)?));
        let Some(mut tree) = repair::repair(trees)? else { return Ok(None) };

        let mut writer = Writer::create(&self.scratch)?;
        copy_content(&mut tree, &filesystems, &mut writer, &mut HashMap::new())?;
        let conversion = self.put(&writer.finish(tree)?)?;
        self.store.put_conversion(&id, &conversion)?;
        Ok(Some(image_layer(&id, &conversion)))
    }

    /// Under a new ID, so that a collection that is deleting an earlier copy cannot take this one.
    fn put(&self, layer: &Layer) -> Result<Conversion> {
        let id = Id::random();
        self.store.put_with(Shelf::Layers, &id, |file| {
            aenv_layer::compress(layer.file(), Codec::Lz4, BufWriter::with_capacity(1 << 20, file))
        })?;
        Ok(Conversion { layer: Some(id), size: layer.disk_size(), ..Conversion::default() })
    }
}

fn image_layer(id: &Id, conversion: &Conversion) -> ImageLayer {
    ImageLayer { id: conversion.layer(id), size: conversion.size, foreign: None, added: None }
}

/// Copies the files of `directory` out of the layers that hold them. `copies` keeps hard links together.
fn copy_content(
    directory: &mut Directory,
    layers: &[Stack],
    writer: &mut Writer,
    copies: &mut HashMap<(usize, u32), Rc<Leaf>>,
) -> Result<()> {
    for node in directory.children.values_mut() {
        if let Node::Directory(child) = node {
            copy_content(child, layers, writer, copies)?;
        } else if let Node::Leaf(leaf) = node
            && let Body::File { layer, block, size: size @ 1.. } = leaf.body
        {
            if let Some(copy) = copies.get(&(layer, block)) {
                *leaf = copy.clone();
                continue;
            }
            let mut offset = u64::from(block) * erofs::BLOCK;
            let copied = writer.append(size, |buffer| {
                layers[layer].read_at(buffer, offset)?;
                offset += buffer.len() as u64;
                Ok(())
            })?;
            *leaf = Rc::new(Leaf {
                attributes: leaf.attributes.clone(),
                body: Body::File { layer, block: copied, size },
            });
            copies.insert((layer, block), leaf.clone());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
