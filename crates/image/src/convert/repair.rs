//! The top layer that makes overlayfs show what unpacking the tars in order would.
//!
//! A layer is converted without knowing what lies below it. So it cannot know the attributes of a directory that it
//! only implies, nor that such a directory is really a symlink, nor the file behind a hard link into a lower layer.
//! The repair layer is the difference between the unpacked tree and the tree that overlayfs shows.

use std::rc::Rc;

use super::budget::Meter;
use super::erofs::Metadata;
use super::tree::{Directory, Name, Node};
use crate::error::{Error, Result, shown};

/// Whether a layer can look wrong under overlayfs.
pub(crate) fn may_need_repair(root: &Directory) -> bool {
    fn depends_on_lower_layers(directory: &Directory) -> bool {
        directory.children.values().any(|child| match child {
            Node::Directory(child) => child.implied || depends_on_lower_layers(child),
            other => matches!(other, Node::LinkBelow(_)),
        })
    }
    // Nearly every tar implies the root, which matters only if another gives it unusual attributes.
    depends_on_lower_layers(root) || !root.has_default_attributes()
}

/// The repair layer for `layers`, lowest first, if they need one.
pub(crate) fn repair(layers: &[Metadata], meter: &mut Meter) -> Result<Option<Directory>> {
    let mut unpacked = Directory::implied();
    let mut overlaid = Directory::implied();
    for (index, layer) in layers.iter().enumerate() {
        let mut layer = layer.tree(index, meter)?;
        overlay(&mut overlaid, &layer, meter)?;
        bind_links(&mut layer, &unpacked)?;
        unpack(&mut unpacked, &[], &layer, meter)?;
    }
    overlaid.attributes.mtime = unpacked.attributes.mtime;
    difference(&unpacked, Some(&overlaid), meter)
}

/// Adds a layer as overlayfs does.
fn overlay(merged: &mut Directory, layer: &Directory, meter: &mut Meter) -> Result<()> {
    merged.set_attributes(layer.attributes.clone(), meter)?;
    if layer.opaque {
        merged.children.clear();
    }
    for (name, node) in &layer.children {
        match node {
            Node::Directory(directory) => overlay(merged.enter(name, meter)?, directory, meter)?,
            Node::Leaf(_) => merged.insert(name, node.clone(), meter)?,
            Node::Whiteout | Node::LinkBelow(_) => drop(merged.children.remove(name)),
        }
    }
    Ok(())
}

fn bind_links(layer: &mut Directory, below: &Directory) -> Result<()> {
    for node in layer.children.values_mut() {
        match node {
            Node::Directory(directory) => bind_links(directory, below)?,
            Node::LinkBelow(target) => match below.get(&below.locate(target)?) {
                Some(leaf @ Node::Leaf(_)) => *node = leaf.clone(),
                _ => {
                    let target = shown(target);
                    return Err(Error::damaged(format!("a hard link points to {target}, which is no file")));
                }
            },
            Node::Leaf(_) | Node::Whiteout => {}
        }
    }
    Ok(())
}

/// Adds a layer's directory at `path` as tar does.
fn unpack(root: &mut Directory, path: &[Name], layer: &Directory, meter: &mut Meter) -> Result<()> {
    let merged = root.enter_all(path, meter)?;
    if !layer.implied {
        merged.set_attributes(layer.attributes.clone(), meter)?;
    }
    if layer.opaque {
        merged.children.clear();
    }
    for (name, node) in &layer.children {
        match node {
            Node::Directory(directory) => {
                let mut path = [path, std::slice::from_ref(name)].concat();
                if directory.implied {
                    path = root.resolve(&path)?;
                    make_implied(root, &path, meter)?;
                }
                unpack(root, &path, directory, meter)?;
            }
            Node::Whiteout => drop(root.enter_all(path, meter)?.children.remove(name)),
            _ => root.enter_all(path, meter)?.insert(name, node.clone(), meter)?,
        }
    }
    Ok(())
}

/// Creates `path` as `mkdir -p` does: a new directory inherits a parent's set-group-ID bit, and then its group too.
fn make_implied(root: &mut Directory, path: &[Name], meter: &mut Meter) -> Result<()> {
    const SET_GROUP_ID: u16 = 0o2000;
    let mut parent = root;
    for name in path {
        let inherits = parent.attributes.mode & SET_GROUP_ID != 0 && !parent.children.contains_key(name);
        let gid = parent.attributes.gid;
        let child = parent.enter(name, meter)?;
        if inherits {
            child.attributes.mode |= SET_GROUP_ID;
            child.attributes.gid = gid;
        }
        parent = child;
    }
    Ok(())
}

/// The directory that turns `shown` into `wanted` when it is laid on top, if they differ.
fn difference(wanted: &Directory, shown: Option<&Directory>, meter: &mut Meter) -> Result<Option<Directory>> {
    let mut patch =
        Directory { attributes: wanted.attributes.clone(), implied: false, ..Directory::implied() };
    let names = shown.iter().flat_map(|shown| shown.children.keys());
    for surplus in names.filter(|name| !wanted.children.contains_key(*name)) {
        patch.insert(surplus, Node::Whiteout, meter)?;
    }
    for (name, node) in &wanted.children {
        let change = match (node, shown.and_then(|shown| shown.children.get(name))) {
            (Node::Directory(wanted), shown) => {
                let shown = if let Some(Node::Directory(shown)) = shown { Some(&**shown) } else { None };
                difference(wanted, shown, meter)?.map(|patch| Node::Directory(patch.into()))
            }
            (Node::Leaf(wanted), Some(Node::Leaf(shown))) if Rc::ptr_eq(wanted, shown) => None,
            _ => Some(node.clone()),
        };
        if let Some(change) = change {
            patch.insert(name, change, meter)?;
        }
    }
    let differs =
        !patch.children.is_empty() || shown.is_none_or(|shown| shown.attributes != wanted.attributes);
    Ok(differs.then_some(patch))
}
