//! A layer's or an image's files, without their content.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::{Error, Result, shown};

/// Also bounds the recursion of everything that walks a tree.
const DEEPEST_PATH: usize = 512;
const MOST_SYMLINKS: usize = 40;

pub(crate) type Name = Vec<u8>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Attributes {
    /// Permission bits alone.
    pub(crate) mode: u16,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// Seconds and nanoseconds.
    pub(crate) mtime: (i64, u32),
    pub(crate) xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Node {
    Directory(Directory),
    /// Hard links share one.
    Leaf(Rc<Leaf>),
    /// Hides the name in lower layers.
    Whiteout,
    /// A hard link to this path in a lower layer.
    LinkBelow(Vec<u8>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Directory {
    pub(crate) attributes: Attributes,
    pub(crate) children: BTreeMap<Name, Node>,
    /// The tar has no entry for it, so its true attributes are a lower layer's.
    pub(crate) implied: bool,
    /// Hides its content in lower layers.
    pub(crate) opaque: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Leaf {
    pub(crate) attributes: Attributes,
    pub(crate) body: Body,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Body {
    /// Content at `block` of the image's layer number `layer`, or of the filesystem being written.
    File {
        layer: usize,
        block: u32,
        size: u64,
    },
    Symlink(Vec<u8>),
    /// Device numbers are in the kernel's 32-bit encoding.
    CharDevice(u32),
    BlockDevice(u32),
    Fifo,
}

impl Node {
    pub(crate) fn symlink_target(&self) -> Option<&[u8]> {
        match self {
            Self::Leaf(leaf) => match &leaf.body {
                Body::Symlink(target) => Some(target),
                _ => None,
            },
            _ => None,
        }
    }
}

impl Directory {
    pub(crate) fn implied() -> Self {
        let attributes = Attributes { mode: 0o755, ..Attributes::default() };
        Self { attributes, children: BTreeMap::new(), implied: true, opaque: false }
    }

    /// Whether nothing but its time tells this from a directory that no tar describes.
    pub(crate) fn has_default_attributes(&self) -> bool {
        Attributes { mtime: (0, 0), ..self.attributes.clone() } == Self::implied().attributes
    }

    pub(crate) fn get(&self, path: &[Name]) -> Option<&Node> {
        let (last, parents) = path.split_last()?;
        let parent = parents.iter().try_fold(self, |directory, name| match directory.children.get(name) {
            Some(Node::Directory(child)) => Some(child),
            _ => None,
        });
        parent?.children.get(last)
    }

    /// The child directory `name`, which replaces anything else of that name.
    pub(crate) fn enter(&mut self, name: &[u8]) -> &mut Self {
        let node = self.children.entry(name.to_vec()).or_insert_with(|| Node::Directory(Self::implied()));
        if !matches!(node, Node::Directory(_)) {
            *node = Node::Directory(Self { implied: false, opaque: true, ..Self::implied() });
        }
        match node {
            Node::Directory(directory) => directory,
            _ => unreachable!("it was just made a directory"),
        }
    }

    pub(crate) fn enter_all(&mut self, path: &[Name]) -> &mut Self {
        path.iter().fold(self, |directory, name| directory.enter(name))
    }

    /// Follows every symlink in `path`, with this directory as the root, which none can lead out of.
    pub(crate) fn resolve(&self, path: &[Name]) -> Result<Vec<Name>> {
        let mut pending: Vec<Name> = path.iter().rev().cloned().collect();
        let (mut resolved, mut followed) = (Vec::new(), 0);
        while let Some(name) = pending.pop() {
            if name == b".." {
                resolved.pop();
                continue;
            }
            resolved.push(name);
            if let Some(target) = self.get(&resolved).and_then(Node::symlink_target) {
                followed += 1;
                resolved.truncate(if target.starts_with(b"/") { 0 } else { resolved.len() - 1 });
                pending.extend(components(target).rev());
            }
            if followed > MOST_SYMLINKS || resolved.len() > DEEPEST_PATH {
                let path = shown(&path.join(&b'/'));
                return Err(Error::OverLimit(format!(
                    "{path} is over the limit of {DEEPEST_PATH} directories or {MOST_SYMLINKS} symlinks in a path"
                )));
            }
        }
        Ok(resolved)
    }

    /// The resolved path of a tar entry, whose own name is not followed.
    pub(crate) fn locate(&self, path: &[u8]) -> Result<Vec<Name>> {
        let mut clean = Vec::new();
        for name in components(path) {
            if name == b".." { drop(clean.pop()) } else { clean.push(name) }
        }
        let last = clean.pop();
        Ok(self.resolve(&clean)?.into_iter().chain(last).collect())
    }
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = Name> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")).map(<[u8]>::to_vec)
}
