//! Reads an OCI layer's tar, with its whiteouts and links, into a tree.

use std::io::Read;

use super::budget::Meter;
use super::erofs::{Writer, can_store_xattr};
use super::tar_stream::{Entry, Kind, TarStream};
use super::tree::{Body, Directory, Leaf, Name, Node};
use crate::error::{Error, Result, shown};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_NAME: usize = 255;
const MAX_LINK: usize = 4095;
/// A tar need not list the directories that its files are in, so two bytes of a path can create one. A layer may imply
/// this many, plus one for each entry, so that a conversion's work grows no faster than its tar.
const MAX_IMPLIED: usize = 100_000;

/// Reads `tar` into a tree, passing each file's content to `writer`.
pub(crate) fn read(tar: impl Read, writer: &mut Writer, meter: &mut Meter) -> Result<Directory> {
    let mut tar = TarStream::new(tar);
    let mut root = Directory::implied();
    let mut may_imply = MAX_IMPLIED;
    while let Some(Entry { path, mut attributes, kind }) = tar.next_entry()? {
        attributes.xattrs.retain(|name, _| can_store_xattr(name));
        if attributes.xattrs.is_empty() {
            // `retain` keeps the emptied map's allocation, and `clear` frees it.
            attributes.xattrs.clear();
        }
        let location = root.locate(&path)?;
        check_names(&path, &location, &kind)?;

        let Some((name, parents)) = location.split_last() else {
            if !matches!(kind, Kind::Directory) {
                return Err(Error::damaged(format!("{} would replace the root directory", shown(&path))));
            }
            root.set_attributes(attributes, meter)?;
            root.implied = false;
            continue;
        };
        // Old images contain AUFS's own directories, such as `.wh..wh.plnk`.
        if parents.iter().any(|parent| parent.starts_with(WHITEOUT)) {
            continue;
        }
        may_imply = (may_imply + 1).checked_sub(root.missing_directories(parents)).ok_or_else(|| {
            Error::OverLimit(format!(
                "a layer is over the limit of {MAX_IMPLIED} directories that its tar does not list: list them"
            ))
        })?;
        if name.starts_with(WHITEOUT) {
            white_out(root.enter_all(parents, meter)?, name, meter)?;
            continue;
        }
        let node = match kind {
            Kind::Directory => {
                let directory = root.enter_all(&location, meter)?;
                directory.set_attributes(attributes, meter)?;
                directory.implied = false;
                continue;
            }
            Kind::File { size } => {
                let block = writer.append(size, |buffer| tar.read_content(buffer))?;
                Node::Leaf(Leaf::new(attributes, Body::File { layer: 0, block, size }, meter)?)
            }
            Kind::Sparse { size, extents } => {
                let block = writer.allocate(size)?;
                extents
                    .iter()
                    .try_for_each(|extent| writer.write_extent(block, *extent, |it| tar.read_content(it)))?;
                Node::Leaf(Leaf::new(attributes, Body::File { layer: 0, block, size }, meter)?)
            }
            // To overlayfs, device 0:0 is a whiteout.
            Kind::Special(Body::CharDevice(0)) => Node::Whiteout,
            Kind::Special(body) => Node::Leaf(Leaf::new(attributes, body, meter)?),
            Kind::HardLink { target } => {
                let target = root.locate(&target)?;
                match root.get(&target) {
                    Some(Node::Directory(_)) => {
                        return Err(Error::damaged(format!("{} links to a directory", shown(&path))));
                    }
                    Some(Node::Whiteout) | None => Node::LinkBelow(target.join(&b'/')),
                    Some(linked) => linked.clone(),
                }
            }
        };
        root.enter_all(parents, meter)?.insert(name, node, meter)?;
    }
    Ok(root)
}

/// A whiteout hides lower layers only, never an entry of its own layer, whichever comes first in the tar.
fn white_out(parent: &mut Directory, marker: &[u8], meter: &mut Meter) -> Result<()> {
    let hidden = &marker[WHITEOUT.len()..];
    match parent.children.get_mut(hidden) {
        _ if marker == OPAQUE => parent.opaque = true,
        _ if matches!(hidden, b"" | b"." | b"..") => {}
        Some(Node::Directory(own)) => (own.opaque, own.implied) = (true, false),
        Some(_) => {}
        None => parent.insert(hidden, Node::Whiteout, meter)?,
    }
    Ok(())
}

fn link_target(kind: &Kind) -> &[u8] {
    match kind {
        Kind::HardLink { target } | Kind::Special(Body::Symlink(target)) => target,
        _ => &[],
    }
}

fn check_names(path: &[u8], location: &[Name], kind: &Kind) -> Result<()> {
    if path.contains(&0) || link_target(kind).contains(&0) {
        return Err(Error::damaged(format!("{} has a NUL in its name or target", shown(path))));
    }
    let too_long = |name: &Name| name.strip_prefix(WHITEOUT).unwrap_or(name).len() > MAX_NAME;
    if location.iter().any(too_long) || link_target(kind).len() > MAX_LINK {
        return Err(Error::OverLimit(format!(
            "{} is over Linux's limit of {MAX_NAME} bytes in a name or {MAX_LINK} in a link: shorten it",
            shown(path)
        )));
    }
    Ok(())
}
