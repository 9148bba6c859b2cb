//! A layer's or an image's files, without their content.
//!
//! Whatever makes a tree larger takes a [`Meter`], and charges it what the allocator hands out.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::budget::{Meter, allocation, map_entry};
use crate::error::{Error, Result, shown};

/// The most directories in a path. This also bounds the recursion of everything that walks a tree.
const MAX_DEPTH: usize = 512;
const MAX_SYMLINKS: usize = 40;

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
    Directory(Box<Directory>),
    /// Anything but a directory. Hard links share one leaf.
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

impl Attributes {
    fn cost(&self) -> usize {
        let cost = |(index, (name, value)): (usize, (&Vec<u8>, &Vec<u8>))| {
            map_entry::<Vec<u8>, Vec<u8>>(index) + allocation(name.capacity()) + allocation(value.capacity())
        };
        self.xattrs.iter().enumerate().map(cost).sum()
    }
}

impl Leaf {
    pub(crate) fn new(attributes: Attributes, body: Body, meter: &mut Meter) -> Result<Rc<Self>> {
        let target = if let Body::Symlink(target) = &body { target.capacity() } else { 0 };
        // An `Rc` has two counters.
        meter
            .charge(allocation(size_of::<(Self, usize, usize)>()) + attributes.cost() + allocation(target))?;
        Ok(Rc::new(Self { attributes, body }))
    }
}

impl Node {
    /// The node's memory. This excludes leaves and a directory's children, which were charged when they were made.
    fn cost(&self) -> usize {
        match self {
            Self::Directory(directory) => allocation(size_of::<Directory>()) + directory.attributes.cost(),
            Self::LinkBelow(target) => allocation(target.capacity()),
            Self::Leaf(_) | Self::Whiteout => 0,
        }
    }

    pub(crate) fn symlink_target(&self) -> Option<&[u8]> {
        let Self::Leaf(leaf) = self else { return None };
        let Body::Symlink(target) = &leaf.body else { return None };
        Some(target)
    }
}

impl Directory {
    pub(crate) fn implied() -> Self {
        let attributes = Attributes { mode: 0o755, ..Attributes::default() };
        Self { attributes, children: BTreeMap::new(), implied: true, opaque: false }
    }

    /// Whether the attributes, apart from the time, are those of a directory that no tar lists.
    pub(crate) fn has_default_attributes(&self) -> bool {
        Attributes { mtime: (0, 0), ..self.attributes.clone() } == Self::implied().attributes
    }

    pub(crate) fn get(&self, path: &[Name]) -> Option<&Node> {
        let (last, parents) = path.split_last()?;
        let parent = parents.iter().try_fold(self, |directory, name| match directory.children.get(name) {
            Some(Node::Directory(child)) => Some(&**child),
            _ => None,
        });
        parent?.children.get(last)
    }

    /// How many directories [`Self::enter_all`] would create for `path`.
    pub(crate) fn missing_directories(&self, path: &[Name]) -> usize {
        let existing = path.iter().scan(self, |directory, name| {
            let Node::Directory(child) = directory.children.get(name)? else { return None };
            *directory = child;
            Some(())
        });
        path.len() - existing.count()
    }

    pub(crate) fn set_attributes(&mut self, attributes: Attributes, meter: &mut Meter) -> Result<()> {
        meter.charge(attributes.cost())?;
        self.attributes = attributes;
        Ok(())
    }

    /// Adds a child, replacing any other of that name.
    pub(crate) fn insert(&mut self, name: &[u8], node: Node, meter: &mut Meter) -> Result<()> {
        meter.charge(map_entry::<Name, Node>(self.children.len()) + allocation(name.len()) + node.cost())?;
        self.children.insert(name.to_vec(), node);
        Ok(())
    }

    /// Returns the child directory `name`. If there is none, creates it in place of anything else of that name.
    pub(crate) fn enter(&mut self, name: &[u8], meter: &mut Meter) -> Result<&mut Self> {
        let old = self.children.get(name);
        if !matches!(old, Some(Node::Directory(_))) {
            let new = Self { implied: old.is_none(), opaque: old.is_some(), ..Self::implied() };
            self.insert(name, Node::Directory(new.into()), meter)?;
        }
        match self.children.get_mut(name) {
            Some(Node::Directory(directory)) => Ok(directory),
            _ => unreachable!("it was just made a directory"),
        }
    }

    pub(crate) fn enter_all(&mut self, path: &[Name], meter: &mut Meter) -> Result<&mut Self> {
        path.iter().try_fold(self, |directory, name| directory.enter(name, meter))
    }

    /// Follows every symlink in `path`. This directory is the root, and no link can lead out of it.
    pub(crate) fn resolve(&self, path: &[Name]) -> Result<Vec<Name>> {
        let mut pending: Vec<Name> = path.iter().rev().cloned().collect();
        let mut resolved = Vec::new();
        let mut followed = 0;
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
            if followed > MAX_SYMLINKS || resolved.len() > MAX_DEPTH {
                let path = shown(&path.join(&b'/'));
                return Err(Error::OverLimit(format!(
                    "{path} is over the limit of {MAX_DEPTH} directories or {MAX_SYMLINKS} symlinks in a path"
                )));
            }
        }
        Ok(resolved)
    }

    /// Resolves a tar entry's path. A symlink in the last component is not followed.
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
