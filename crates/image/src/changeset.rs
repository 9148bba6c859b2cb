//! What an OCI layer's tar means: its entries, whiteouts and links, as a tree.

use std::io::Read;
use std::rc::Rc;

use crate::erofs::{Writer, can_store_xattr};
use crate::tar_stream::{Entry, Kind, TarStream};
use crate::tree::{Body, Directory, Leaf, Name, Node};
use crate::{Error, Result, shown};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const LONGEST_NAME: usize = 255;
const LONGEST_LINK: usize = 4095;
/// The tree is held in memory. This allows about four million files.
const METADATA_BUDGET: usize = 1 << 30;
const COST_OF_A_NODE: usize = 200;

/// Reads `tar` into a tree, passing each file's content to `writer`.
pub(crate) fn read(tar: impl Read, writer: &mut Writer) -> Result<Directory> {
    let (mut tar, mut root, mut cost) = (TarStream::new(tar), Directory::implied(), 0);
    while let Some(Entry { path, mut attributes, kind }) = tar.next_entry()? {
        attributes.xattrs.retain(|name, _| can_store_xattr(name));
        let location = root.locate(&path)?;
        check_names(&path, &location, &kind)?;

        let new_nodes =
            (1..=location.len()).rev().take_while(|depth| root.get(&location[..*depth]).is_none());
        cost += new_nodes.map(|depth| COST_OF_A_NODE + location[depth - 1].len()).sum::<usize>()
            + link_target(&kind).len();
        cost += attributes.xattrs.iter().map(|(name, value)| name.len() + value.len() + 64).sum::<usize>();
        if cost > METADATA_BUDGET {
            return Err(Error::OverLimit(
                "a layer is over the limit of 1 GiB of names and attributes: split it".into(),
            ));
        }

        let Some((name, parents)) = location.split_last() else {
            if !matches!(kind, Kind::Directory) {
                return Err(Error::damaged(format!("{} would replace the root directory", shown(&path))));
            }
            (root.attributes, root.implied) = (attributes, false);
            continue;
        };
        // AUFS's bookkeeping, in images built long ago.
        if parents.iter().any(|parent| parent.starts_with(WHITEOUT)) {
            continue;
        }
        if name.starts_with(WHITEOUT) {
            white_out(root.enter_all(parents), name);
            continue;
        }
        let node = match kind {
            Kind::Directory => {
                let directory = root.enter_all(&location);
                (directory.attributes, directory.implied) = (attributes, false);
                continue;
            }
            Kind::File { size } => {
                let block = writer.append(size, |buffer| tar.read_content(buffer))?;
                Node::Leaf(Rc::new(Leaf { attributes, body: Body::File { layer: 0, block, size } }))
            }
            // To overlayfs, device 0:0 is a whiteout.
            Kind::Special(Body::CharDevice(0)) => Node::Whiteout,
            Kind::Special(body) => Node::Leaf(Rc::new(Leaf { attributes, body })),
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
        // Symlinks can make this far longer than the tar's own text.
        if let Node::LinkBelow(target) = &node {
            cost += target.len();
        }
        root.enter_all(parents).children.insert(name.clone(), node);
    }
    Ok(root)
}

/// A whiteout hides lower layers only, never an entry of its own layer, whichever comes first in the tar.
fn white_out(parent: &mut Directory, marker: &[u8]) {
    let hidden = &marker[WHITEOUT.len()..];
    if marker == OPAQUE {
        parent.opaque = true;
    } else if !matches!(hidden, b"" | b"." | b"..")
        && let Node::Directory(own) = parent.children.entry(hidden.to_vec()).or_insert(Node::Whiteout)
    {
        (own.opaque, own.implied) = (true, false);
    }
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
    let too_long = |name: &Name| name.strip_prefix(WHITEOUT).unwrap_or(name).len() > LONGEST_NAME;
    if location.iter().any(too_long) || link_target(kind).len() > LONGEST_LINK {
        return Err(Error::OverLimit(format!(
            "{} is over Linux's limit of {LONGEST_NAME} bytes in a name or {LONGEST_LINK} in a link: shorten it",
            shown(path)
        )));
    }
    Ok(())
}
