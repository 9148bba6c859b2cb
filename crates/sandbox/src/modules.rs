//! The guest kernel's modules, as a layer. It belongs to a memory, not to an image: it must match the kernel that runs.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek};
use std::path::Path;

use aenv_image::{Converter, Digest, Recipe};
use aenv_sync::blocking;
use aenv_types::ImageLayer;
use anyhow::{Context, Result};

use crate::Node;

impl Node {
    /// Those of the kernel that this node boots, unless it has none. They are converted again if the store, which may
    /// have them, is not up.
    pub(crate) async fn modules_layer(&self, is_store_up: bool) -> Result<Option<ImageLayer>> {
        let Some(tree) = self.guest.modules.clone() else { return Ok(None) };
        let (converter, scratch) = (Converter::new(self.store.clone(), &self.scratch), self.scratch.clone());
        let convert = move || {
            let mut tar = pack(&tree, &scratch)?;
            let digest = Digest::of_stream(&tar)?;
            if !(is_store_up && converter.has(&digest).unwrap_or(false)) {
                tar.rewind()?;
                converter.convert(&digest, BufReader::new(tar))?;
            }
            Ok(converter.assemble(&Recipe { layers: vec![digest], ..Recipe::default() })?.layers.pop())
        };
        blocking(move || convert().map_err(|error: aenv_image::Error| io::Error::other(error)))
            .await
            .context("cannot store the guest kernel's modules")
    }
}

fn pack(tree: &Path, scratch: &Path) -> io::Result<File> {
    let mut tar = tar::Builder::new(BufWriter::new(tempfile::tempfile_in(scratch)?));
    tar.mode(tar::HeaderMode::Deterministic);
    tar.follow_symlinks(false);
    tar.sparse(false);
    tar.append_dir_all(".", tree)?;
    let mut file = tar.into_inner()?.into_inner()?;
    file.rewind().map(|()| file)
}
