//! Extended attributes, which also carry everything overlayfs and the repair layer need to know.

use std::collections::BTreeMap;

use super::field;
use crate::convert::tree::Node;
use crate::error::{Error, Result, shown};

pub(super) type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// overlayfs hides this namespace from the guest, so it is also the place for our own marks.
const OVERLAY: &[u8] = b"trusted.overlay.";
/// What overlayfs shows as a plain attribute in [`OVERLAY`], without obeying it.
const ESCAPED: &[u8] = b"trusted.overlay.overlay.";
pub(super) const OPAQUE: &[u8] = b"trusted.overlay.opaque";
/// Makes overlayfs filter whiteouts from a directory that no other layer has.
const ORIGIN: &[u8] = b"trusted.overlay.origin";
pub(super) const IMPLIED: &[u8] = b"trusted.overlay.aenv.implied";
pub(super) const LINK_BELOW: &[u8] = b"trusted.overlay.aenv.link";

const HEADER: usize = 12;
const PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

/// Whether Linux accepts the name. An SELinux label is refused too: it belongs to the host that built the image.
pub(crate) fn can_store(name: &[u8]) -> bool {
    // An ACL's prefix is its whole name.
    let is_whole = |(_, suffix): (u8, &[u8])| suffix.is_empty() == name.starts_with(b"system.");
    split(name).is_some_and(is_whole) && !name.contains(&0) && name != b"security.selinux"
}

fn split(name: &[u8]) -> Option<(u8, &[u8])> {
    PREFIXES.iter().find_map(|(index, prefix)| Some((*index, name.strip_prefix(*prefix)?)))
}

/// The node's own attributes, escaped, and its marks.
pub(super) fn of(node: &Node) -> Xattrs {
    let escape = |own: &Xattrs| -> Xattrs {
        let rename =
            |name: &Vec<u8>| name.strip_prefix(OVERLAY).map_or(name.clone(), |rest| [ESCAPED, rest].concat());
        own.iter().map(|(name, value)| (rename(name), value.clone())).collect()
    };
    match node {
        Node::Leaf(leaf) => escape(&leaf.attributes.xattrs),
        Node::Whiteout => Xattrs::new(),
        Node::LinkBelow(target) => [(LINK_BELOW.to_vec(), target.clone())].into(),
        Node::Directory(directory) => {
            let hides =
                directory.children.values().any(|child| matches!(child, Node::Whiteout | Node::LinkBelow(_)));
            let marks =
                [(directory.opaque, OPAQUE, "y"), (directory.implied, IMPLIED, ""), (hides, ORIGIN, "")];
            let mut xattrs = escape(&directory.attributes.xattrs);
            xattrs.extend(
                marks.iter().filter(|mark| mark.0).map(|(_, name, value)| (name.to_vec(), (*value).into())),
            );
            xattrs
        }
    }
}

/// The node's own attributes again, without the marks.
pub(super) fn unescape(stored: &Xattrs) -> Xattrs {
    let own = stored.iter().filter_map(|(name, value)| match name.strip_prefix(ESCAPED) {
        Some(rest) => Some(([OVERLAY, rest].concat(), value.clone())),
        None => (!name.starts_with(OVERLAY)).then(|| (name.clone(), value.clone())),
    });
    own.collect()
}

/// The bytes that follow an inode, and the inode's field that gives their length.
pub(super) fn encode(xattrs: &Xattrs) -> Result<(Vec<u8>, u16)> {
    if xattrs.is_empty() {
        return Ok((Vec::new(), 0));
    }
    let mut bytes = vec![0; HEADER];
    let mut count = 0;
    for (name, value) in xattrs {
        let Some((index, suffix)) = split(name) else { continue };
        let too_large = |_| {
            let limits = "255 bytes in a name, 64 KiB in a value and 256 KiB on a file";
            Error::OverLimit(format!("the extended attribute {} is over the limit of {limits}", shown(name)))
        };
        // Linux's limit counts the prefix too.
        u8::try_from(name.len()).map_err(too_large)?;
        bytes.extend([u8::try_from(suffix.len()).map_err(too_large)?, index]);
        bytes.extend(u16::try_from(value.len()).map_err(too_large)?.to_le_bytes());
        bytes.extend([suffix, value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        count = u16::try_from((bytes.len() - HEADER) / 4 + 1).map_err(too_large)?;
    }
    Ok((bytes, count))
}

pub(super) fn encoded_length(count: u16) -> u64 {
    count.checked_sub(1).map_or(0, |words| HEADER as u64 + 4 * u64::from(words))
}

pub(super) fn decode(bytes: &[u8]) -> Option<Xattrs> {
    let mut xattrs = Xattrs::new();
    let mut at = HEADER;
    while let Some(head) = bytes.get(at..at + 4) {
        let length = usize::from(head[0]) + usize::from(u16::from_le_bytes(field(head, 2)));
        let (suffix, value) = bytes.get(at + 4..at + 4 + length)?.split_at(head[0].into());
        let (_, prefix) = PREFIXES.iter().find(|(index, _)| *index == head[1])?;
        xattrs.insert([prefix, suffix].concat(), value.to_vec());
        at += 4 + length.next_multiple_of(4);
    }
    Some(xattrs)
}
