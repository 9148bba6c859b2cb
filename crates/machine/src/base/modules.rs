//! The guest kernel's modules, as a layer. The layer belongs to a snapshot's memory and not to its image, because
//! it must match the kernel that runs.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek};
use std::path::Path;

use aenv_image::{Converter, Digest, Recipe};
use aenv_store::Store;
use aenv_types::ImageLayer;
use anyhow::Result;

/// The store may have the layer already, but it is asked only if it is up.
pub(super) fn convert_modules(
    tree: &Path,
    store: Store,
    scratch: &Path,
    is_store_up: bool,
) -> Result<Option<ImageLayer>> {
    let converter = Converter::new(store, scratch);
    let mut tar = pack(tree, scratch)?;
    let digest = Digest::of_stream(&tar)?;
    if !(is_store_up && converter.has(&digest).unwrap_or(false)) {
        tar.rewind()?;
        converter.convert(&digest, BufReader::new(tar))?;
    }
    Ok(converter.assemble(&Recipe { layers: vec![digest], ..Recipe::default() })?.layers.pop())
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
