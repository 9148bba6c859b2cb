//! A second reader of EROFS, which shares no code with the writer and insists on what the kernel counts on.

use std::collections::{BTreeMap, HashMap};

use crate::{index, number};

pub(crate) const DIRECTORY: u64 = 0o040_000;
pub(crate) const FILE: u64 = 0o100_000;
pub(crate) const SYMLINK: u64 = 0o120_000;
pub(crate) const KIND: u64 = 0o170_000;
const CHAR_DEVICE: u64 = 0o020_000;
const BLOCK: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Node {
    pub(crate) mode: u64,
    pub(crate) content: Vec<u8>,
    pub(crate) children: BTreeMap<Vec<u8>, Node>,
    pub(crate) is_whiteout: bool,
    pub(crate) is_opaque: bool,
}

pub(crate) fn read(image: &[u8]) -> Node {
    let field = |at: usize, width| number(image, 1024 + at, width);
    assert_eq!((field(0, 4), field(12, 1), index(field(36, 4)) * BLOCK), (0xE0F5_E1E2, 12, image.len()));
    let mut reader = Reader { image, table: &image[index(field(40, 4)) * BLOCK..], links: HashMap::new() };
    let root = reader.node(field(14, 2), field(14, 2));
    assert_eq!((root.mode & KIND, reader.links.len() as u64), (DIRECTORY, field(16, 8)));
    for (inode, links) in &reader.links {
        assert_eq!(number(reader.table, 32 * index(*inode) + 44, 4), *links, "the links of inode {inode}");
    }
    root
}

struct Reader<'a> {
    image: &'a [u8],
    table: &'a [u8],
    /// How many names each inode has.
    links: HashMap<u64, u64>,
}

impl Reader<'_> {
    fn node(&mut self, own: u64, parent: u64) -> Node {
        let inode = &self.table[32 * index(own)..];
        let (mode, size, block) = (number(inode, 4, 2), index(number(inode, 8, 8)), number(inode, 16, 4));
        assert!(own != 0 && number(inode, 0, 2) == 1 && number(inode, 40, 4) < 1_000_000_000);
        let content = if size == 0 { &[] } else { &self.image[index(block) * BLOCK..][..size] };
        let is_opaque = is_opaque(&inode[64..], index(number(inode, 2, 2)));
        let mut node = Node { mode, is_opaque, ..Node::default() };
        match mode & KIND {
            DIRECTORY => node.children = self.children(content, own, parent),
            SYMLINK => assert!((1..BLOCK).contains(&size) && !content.contains(&0)),
            kind => node.is_whiteout = (kind, block) == (CHAR_DEVICE, 0),
        }
        if mode & KIND != DIRECTORY {
            assert!(!is_opaque);
            node.content = content.to_vec();
        }
        node
    }

    fn children(&mut self, listing: &[u8], own: u64, parent: u64) -> BTreeMap<Vec<u8>, Node> {
        let (mut children, mut last, mut dots) = (BTreeMap::new(), &[][..], Vec::new());
        for block in listing.chunks(BLOCK) {
            let starts: Vec<_> = block[..index(number(block, 8, 2))]
                .chunks(12)
                .map(|entry| index(number(entry, 8, 2)))
                .collect();
            for (position, start) in starts.iter().enumerate() {
                let name = match starts.get(position + 1) {
                    Some(end) => &block[*start..*end],
                    None => block[*start..].split(|byte| *byte == 0).next().unwrap(),
                };
                assert!(last < name && name.len() <= 255 && !name.contains(&b'/') && !name.contains(&0));
                last = name;
                let inode = number(block, 12 * position, 8);
                *self.links.entry(inode).or_default() += 1;
                if matches!(name, b"." | b"..") {
                    dots.push(inode);
                    continue;
                }
                let child = self.node(inode, own);
                let kinds = [0, FILE, DIRECTORY, CHAR_DEVICE, 0o060_000, 0o010_000, 0, SYMLINK];
                assert_eq!(kinds[usize::from(block[12 * position + 10])], child.mode & KIND);
                children.insert(name.to_vec(), child);
            }
        }
        assert_eq!(dots, [own, parent]);
        children
    }
}

/// Also checks every other attribute that follows an inode.
fn is_opaque(after_inode: &[u8], count: usize) -> bool {
    let Some(words) = count.checked_sub(1) else { return false };
    let (mut rest, mut is_opaque) = (&after_inode[12..][..4 * words], false);
    while let [length, prefix, ..] = *rest {
        let name = &rest[4..][..length.into()];
        // An ACL's prefix is its whole name. Linux lists a name that breaks these rules, and then refuses to read it.
        let prefix_length =
            [None, Some(5), Some(0), Some(0), Some(8), None, Some(9)][usize::from(prefix)].unwrap();
        assert!(
            name.is_empty() == (prefix_length == 0) && prefix_length + name.len() <= 255,
            "{prefix} {name:?}"
        );
        assert!(!name.contains(&0), "{name:?}");
        if let (4, Some(mark)) = (prefix, name.strip_prefix(b"overlay.")) {
            let is_ours = matches!(mark, b"opaque" | b"origin" | b"aenv.implied" | b"aenv.link");
            assert!(is_ours || mark.starts_with(b"overlay."), "a layer gives overlayfs the order {mark:?}");
            is_opaque |= mark == b"opaque";
        }
        rest = &rest[(4 + name.len() + index(number(rest, 2, 2))).next_multiple_of(4)..];
    }
    is_opaque
}
