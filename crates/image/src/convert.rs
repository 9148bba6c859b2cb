//! From OCI layers to stored layers, and from those to an image.

use std::collections::HashMap;
use std::io::{BufWriter, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aenv_layer::{Codec, Layer, Source, Stack};
use aenv_store::{Id, Image, ImageLayer, Shelf, Store};
use serde::{Deserialize, Serialize};

use crate::digest::Hashing;
use crate::erofs::{self, Writer};
use crate::tree::{Body, Directory, Leaf, Node};
use crate::{Digest, Error, Recipe, Result, changeset, compression, repair};

/// Part of every converted layer's ID. It must change whenever the bytes that a tar converts to do.
const CONVERSION: &[u8] = b"erofs 1";

#[derive(Serialize, Deserialize)]
struct Conversion {
    size: u64,
    may_need_repair: bool,
    /// Its root is opaque, which overlayfs ignores.
    hides_all_below: bool,
}

/// Its methods block.
#[derive(Clone)]
pub struct Converter {
    store: Store,
    scratch: PathBuf,
}

impl Converter {
    pub fn new(store: Store, scratch: &Path) -> Self {
        Self { store, scratch: scratch.into() }
    }

    pub fn has(&self, digest: &Digest) -> bool {
        self.store.contains(Shelf::Conversions, &layer_id(digest))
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
        let stored = self.put(layer_id(digest), &writer.finish(tree)?)?;
        let conversion = Conversion { size: stored.size, may_need_repair, hides_all_below };
        Ok(self.store.put_durably(Shelf::Conversions, &stored.id, &conversion, &[])?)
    }

    /// Makes an image of layers that have been converted.
    pub fn assemble(&self, recipe: &Recipe) -> Result<Image> {
        recipe.check()?;
        let (mut layers, mut may_need_repair, mut visible_from) = (Vec::new(), false, 0);
        for digest in &recipe.layers {
            if !self.has(digest) {
                return Err(Error::Invalid(format!("the layer {digest} is missing: upload it first")));
            }
            let id = layer_id(digest);
            let conversion: Conversion = self.store.document(Shelf::Conversions, &id)?;
            may_need_repair |= conversion.may_need_repair;
            if conversion.hides_all_below {
                visible_from = layers.len();
            }
            layers.push(ImageLayer { id, size: conversion.size });
        }
        if may_need_repair {
            layers.extend(self.repair_layer(&layers)?);
        }
        Ok(Image { layers: layers.split_off(visible_from), defaults: recipe.config.defaults() })
    }

    fn repair_layer(&self, layers: &[ImageLayer]) -> Result<Option<ImageLayer>> {
        let open = |layer: &ImageLayer| Ok(Stack::default().with(&self.store.layer(&layer.id)?, 0));
        let filesystems = layers.iter().map(open).collect::<Result<Vec<_>>>()?;
        let trees = filesystems
            .iter()
            .enumerate()
            .map(|(index, filesystem)| Ok(erofs::read_tree(filesystem, index)?));
        let Some(mut tree) = repair::repair(trees)? else { return Ok(None) };

        let mut writer = Writer::create(&self.scratch)?;
        copy_content(&mut tree, &filesystems, &mut writer, &mut HashMap::new())?;
        let inputs: Vec<_> =
            layers.iter().map(|layer| layer.id.as_str().as_bytes()).chain([&b"repair 1"[..]]).collect();
        self.put(Id::derived(&inputs), &writer.finish(tree)?).map(Some)
    }

    fn put(&self, id: Id, layer: &Layer) -> Result<ImageLayer> {
        self.store.put_with(Shelf::Layers, &id, |file| {
            aenv_layer::compress(layer.file(), Codec::Lz4, BufWriter::with_capacity(1 << 20, &mut *file))?;
            // Its ID is reused for ever, so a power cut must not leave half of it.
            file.sync_all()
        })?;
        Ok(ImageLayer { id, size: layer.disk_size() })
    }
}

fn layer_id(digest: &Digest) -> Id {
    Id::derived(&[CONVERSION, digest.hex().as_bytes()])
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
