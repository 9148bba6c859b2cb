//! The top layer that makes overlayfs show what unpacking the tars in order would.
//!
//! A layer is converted without knowing what lies below it. So it cannot know the attributes of a directory that it
//! only implies, nor that such a directory is really a symlink, nor the file behind a hard link into a lower layer.
//! The repair is the difference between the two readings of the same layers.

use std::rc::Rc;

use crate::tree::{Directory, Name, Node};
use crate::{Error, Result, shown};

/// Whether a layer can look wrong under overlayfs.
pub(crate) fn may_need_repair(root: &Directory) -> bool {
    fn has_loose_ends(directory: &Directory) -> bool {
        directory.children.values().any(|child| match child {
            Node::Directory(child) => child.implied || has_loose_ends(child),
            other => matches!(other, Node::LinkBelow(_)),
        })
    }
    // Nearly every tar implies the root, which matters only if another gives it unusual attributes.
    has_loose_ends(root) || !root.has_default_attributes()
}

/// The repair layer for `layers`, lowest first, if they need one.
pub(crate) fn repair(layers: impl Iterator<Item = Result<Directory>>) -> Result<Option<Directory>> {
    let (mut unpacked, mut overlaid) = (Directory::implied(), Directory::implied());
    for layer in layers {
        let mut layer = layer?;
        overlay(&mut overlaid, &layer);
        bind_links(&mut layer, &unpacked)?;
        unpack(&mut unpacked, &[], &layer)?;
    }
    overlaid.attributes.mtime = unpacked.attributes.mtime;
    Ok(difference(&unpacked, Some(&overlaid)))
}

/// Adds a layer as overlayfs does.
fn overlay(merged: &mut Directory, layer: &Directory) {
    merged.attributes = layer.attributes.clone();
    if layer.opaque {
        merged.children.clear();
    }
    for (name, node) in &layer.children {
        match node {
            Node::Directory(directory) => overlay(merged.enter(name), directory),
            Node::Leaf(_) => drop(merged.children.insert(name.clone(), node.clone())),
            Node::Whiteout | Node::LinkBelow(_) => drop(merged.children.remove(name)),
        }
    }
}

fn bind_links(layer: &mut Directory, below: &Directory) -> Result<()> {
    for node in layer.children.values_mut() {
        match node {
            Node::Directory(directory) => bind_links(directory, below)?,
            Node::LinkBelow(target) => match below.get(&below.locate(target)?) {
                Some(leaf @ Node::Leaf(_)) => *node = leaf.clone(),
                _ => {
                    return Err(Error::damaged(format!(
                        "a hard link points to {}, which is no file",
                        shown(target)
                    )));
                }
            },
            Node::Leaf(_) | Node::Whiteout => {}
        }
    }
    Ok(())
}

/// Adds a layer's directory at `path` as tar does.
fn unpack(root: &mut Directory, path: &[Name], layer: &Directory) -> Result<()> {
    let merged = root.enter_all(path);
    if !layer.implied {
        merged.attributes = layer.attributes.clone();
    }
    if layer.opaque {
        merged.children.clear();
    }
    for (name, node) in &layer.children {
        match node {
            Node::Directory(directory) => {
                let path = [path, std::slice::from_ref(name)].concat();
                let path = if directory.implied { root.resolve(&path)? } else { path };
                if directory.implied {
                    make_implied(root, &path);
                }
                unpack(root, &path, directory)?;
            }
            Node::Whiteout => drop(root.enter_all(path).children.remove(name)),
            _ => drop(root.enter_all(path).children.insert(name.clone(), node.clone())),
        }
    }
    Ok(())
}

/// Makes what is missing of `path` as `mkdir -p` does: a set-group-ID directory passes that on, with its group.
fn make_implied(root: &mut Directory, path: &[Name]) {
    const SET_GROUP_ID: u16 = 0o2000;
    path.iter().fold(root, |parent, name| {
        let inherits = parent.attributes.mode & SET_GROUP_ID != 0 && !parent.children.contains_key(name);
        let (gid, child) = (parent.attributes.gid, parent.enter(name));
        if inherits {
            child.attributes.mode |= SET_GROUP_ID;
            child.attributes.gid = gid;
        }
        child
    });
}

/// The directory that turns `shown` into `wanted` when it is laid on top, if they differ.
fn difference(wanted: &Directory, shown: Option<&Directory>) -> Option<Directory> {
    let mut patch =
        Directory { attributes: wanted.attributes.clone(), implied: false, ..Directory::implied() };
    let surplus = shown
        .iter()
        .flat_map(|shown| shown.children.keys())
        .filter(|name| !wanted.children.contains_key(*name));
    patch.children.extend(surplus.map(|name| (name.clone(), Node::Whiteout)));
    for (name, node) in &wanted.children {
        let change = match (node, shown.and_then(|shown| shown.children.get(name))) {
            (Node::Directory(wanted), Some(Node::Directory(shown))) => {
                difference(wanted, Some(shown)).map(Node::Directory)
            }
            (Node::Directory(wanted), _) => difference(wanted, None).map(Node::Directory),
            (Node::Leaf(wanted), Some(Node::Leaf(shown))) if Rc::ptr_eq(wanted, shown) => None,
            _ => Some(node.clone()),
        };
        patch.children.extend(change.map(|change| (name.clone(), change)));
    }
    (!patch.children.is_empty() || shown.is_none_or(|shown| shown.attributes != wanted.attributes))
        .then_some(patch)
}
