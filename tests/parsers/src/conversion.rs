//! From tars to EROFS. The input is a layer, or a script from which several are made.

use std::collections::BTreeSet;

use aenv_image::{Converter, Digest, Error, Recipe};
use aenv_layer::{Layer, Source, Stack};
use aenv_store::Store;
use tar::Builder;
use tar::EntryType::{
    self, Block, Char, Directory, Fifo, GNULongLink, GNULongName, Link, Regular, Symlink, XGlobalHeader,
    XHeader,
};

use crate::erofs::{self, DIRECTORY, FILE, KIND, Node, SYMLINK};
use crate::{MIB, memory, seed, tars};

pub fn check(input: &[u8]) -> bool {
    let Some((mode, rest)) = input.split_first() else { return false };
    if mode % 4 == 0 {
        let (layers, expected) = follow(rest);
        let shown = convert(&layers);
        assert!(expected.is_none() || shown == expected, "{shown:#?}\nis not\n{expected:#?}");
        return shown.is_some();
    }
    let mut layers = vec![tars::mended(rest)];
    if mode % 4 == 1 {
        layers.insert(0, tars::of(&[(Directory, "d", ""), (Regular, "d/f", "old"), (Symlink, "l", "d")]));
    }
    !layers.iter().any(|layer| tars::is_large(layer)) && convert(&layers).is_some()
}

/// What overlayfs shows of the image, unless it is refused.
fn convert(blobs: &[Vec<u8>]) -> Option<Node> {
    let home = tempfile::tempdir().unwrap();
    let store =
        Store::open(&home.path().join("store").to_string_lossy(), &home.path().join("staging")).unwrap();
    let converter = Converter::new(store, home.path());
    let layers: Vec<_> = blobs.iter().map(|blob| Digest::of(blob)).collect();
    // A directory takes two bytes of a path, and a few nodes in memory.
    let image = memory::within(8 * MIB + 4096 * blobs.concat().len(), || {
        layers.iter().zip(blobs).try_for_each(|(digest, blob)| converter.convert(digest, &blob[..]))?;
        converter.assemble(&Recipe { layers, ..Recipe::default() })
    });
    if let Err(error @ (Error::Io(_) | Error::Registry(_))) = &image {
        panic!("the input is to blame: {error}");
    }
    let (image, reader, mut shown) = (image.ok()?, converter.reader().unwrap(), Node::default());
    for layer in image.layers {
        // A sparse file may have any size, and this reader needs it in memory.
        (layer.size <= 64 << 20).then_some(())?;
        // In one read, because decompressing is most of a run's time.
        let stored = reader.file(&layer.id, None).layer().unwrap();
        let bare = stored.file().read_range(0, stored.file().size()).unwrap();
        let filesystem = Stack::default().with(&Layer::open(bare).unwrap(), 0);
        assert_eq!(filesystem.size(), layer.size);
        // overlayfs ignores an opaque root.
        overlay(
            &mut shown,
            Node { is_opaque: false, ..erofs::read(&filesystem.read_range(0, layer.size).unwrap()) },
        );
    }
    Some(shown)
}

/// Imports an image with `max_memory` for its names and attributes, and checks that it holds little more than that.
pub fn import_within(max_memory: usize, blobs: &[Vec<u8>]) -> Result<(), Error> {
    let home = tempfile::tempdir().unwrap();
    let store =
        Store::open(&home.path().join("store").to_string_lossy(), &home.path().join("staging")).unwrap();
    let converter = Converter::with_max_memory(store, home.path(), max_memory);
    let layers: Vec<_> = blobs.iter().map(|blob| Digest::of(blob)).collect();
    // The rest is for buffers, whose sizes are fixed.
    memory::within(max_memory + 2 * MIB, || {
        layers.iter().zip(blobs).try_for_each(|(digest, blob)| converter.convert(digest, &blob[..]))?;
        converter.assemble(&Recipe { layers, ..Recipe::default() }).map(drop)
    })
}

fn overlay(shown: &mut Node, upper: Node) {
    if upper.is_opaque || upper.mode & KIND != DIRECTORY {
        shown.children.clear();
    }
    (shown.mode, shown.content) = (upper.mode, upper.content);
    for (name, node) in upper.children {
        if node.is_whiteout {
            shown.children.remove(&name);
        } else {
            overlay(shown.children.entry(name).or_default(), node);
        }
    }
}

/// Makes layers from steps of three bytes: an action, a path, and a mode or a second path. Also gives what unpacking
/// them in order leaves, if every step has a plain meaning.
fn follow(script: &[u8]) -> (Vec<Vec<u8>>, Option<Node>) {
    let (mut layers, mut model) = (vec![Builder::new(Vec::new())], Some(directory(0o755)));
    let mut written = BTreeSet::new();
    for (serial, &[action, first, second]) in script.as_chunks().0.iter().take(24).enumerate() {
        let (path, other, mode) = (path(first), path(second).join("/"), 0o700 | u32::from(second));
        let (name, parents) = path.split_last().unwrap();
        let beside = |marker: &str| [parents, &[marker]].concat().join("/");
        let (kind, entry, text) = match action % 8 {
            0 | 1 => (Regular, path.join("/"), serial.to_string()),
            2 => (Directory, path.join("/"), String::new()),
            3 => {
                (Symlink, path.join("/"), format!("{}{other}", ["", "/", "../"][usize::from(action / 8 % 3)]))
            }
            4 => (Link, path.join("/"), other),
            5 => (Regular, beside(&format!(".wh.{name}")), String::new()),
            6 => (Regular, beside(".wh..wh..opq"), String::new()),
            _ => {
                layers.push(Builder::new(Vec::new()));
                written.clear();
                continue;
            }
        };
        tars::add(layers.last_mut().unwrap(), kind, &entry, mode, text.as_bytes());
        // A whiteout spares its own layer, so it is a plain removal only where that has written nothing yet.
        let hidden = entry.replace(".wh..wh..opq", "").replace(".wh.", "");
        let is_plain =
            hidden == entry || !written.iter().any(|earlier: &String| earlier.starts_with(&hidden));
        model = model.filter(|_| is_plain).and_then(|model| unpack(model, kind, &entry, mode.into(), &text));
        written.insert(entry);
    }
    (layers.into_iter().map(|layer| layer.into_inner().unwrap()).collect(), model)
}

/// Paths are made of few names, so that entries often collide.
fn path(code: u8) -> Vec<&'static str> {
    (0..=code % 3).map(|depth| ["a", "b", "c"][usize::from(code / 3 / 3u8.pow(depth.into()) % 3)]).collect()
}

fn directory(mode: u64) -> Node {
    Node { mode: DIRECTORY | mode, ..Node::default() }
}

/// Gives up on a path that leads through anything but directories.
fn unpack(mut root: Node, kind: EntryType, path: &str, mode: u64, text: &str) -> Option<Node> {
    let leaf = |mode| Node { mode, content: text.into(), ..Node::default() };
    let new = match kind {
        Directory => directory(mode),
        Symlink => leaf(SYMLINK | 0o777),
        Link => {
            let target = text.split('/').try_fold(&root, |node, name| node.children.get(name.as_bytes()));
            target.filter(|target| target.mode & KIND != DIRECTORY)?.clone()
        }
        _ => leaf(FILE | mode),
    };
    let mut names = path.split('/');
    let name = names.next_back()?;
    let parent = names.try_fold(&mut root, |parent, name| {
        let child = parent.children.entry(name.into()).or_insert_with(|| directory(0o755));
        (child.mode & KIND == DIRECTORY).then_some(child)
    })?;
    match (name.strip_prefix(".wh."), parent.children.get_mut(name.as_bytes())) {
        (Some(".wh..opq"), _) => parent.children.clear(),
        (Some(hidden), _) => drop(parent.children.remove(hidden.as_bytes())),
        (None, Some(old)) if kind == Directory && old.mode & KIND == DIRECTORY => old.mode = new.mode,
        (None, _) => drop(parent.children.insert(name.into(), new)),
    }
    Some(root)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let records = tars::pax(&[
        "path=p/q",
        "size=3",
        "uid=70000",
        "mtime=1700000000.25",
        "SCHILY.xattr.user.a=1\n2",
        "SCHILY.xattr.security.capability=c",
        "SCHILY.xattr.system.posix_acl_access=a",
        "SCHILY.xattr.trusted.overlay.redirect=/d",
    ]);
    let long = "n".repeat(255);
    let kinds = tars::of(&[(Directory, ".", ""), (Char, "c", ""), (Block, "b", ""), (Fifo, "f", "")]);
    let extended = tars::of(&[(XGlobalHeader, "", ""), (XHeader, "", &records), (Regular, "x", "one")]);
    let named = tars::of(&[(GNULongName, "", &long), (GNULongLink, "", &long), (Symlink, "x", "y")]);
    let linked = tars::of(&[(Symlink, "s", "/t/../u"), (Regular, "s/f", "one"), (Link, "h", "s/f")]);
    let sparse = |records: &[&str], content: &str| {
        tars::of(&[(XHeader, "", &tars::pax(records)), (Regular, "x", content)])
    };
    let listed = sparse(&["GNU.sparse.size=9000", "GNU.sparse.map=4096,3,9000,0"], "one");
    let inline =
        sparse(&["GNU.sparse.major=1", "GNU.sparse.realsize=9000"], &format!("{:\0<512}one", "1\n512\n3\n"));
    let upper = tars::of(&[(Regular, "l/g", "new"), (Link, "h", "d/f"), (Regular, "d/.wh.f", "")]);
    // The paths 0, 3 and 6 are a, b and c; 1 and 10 are a/a and a/b.
    let scripts: [&[[u8; 3]]; 3] = [
        &[[2, 0, 0], [0, 1, 9], [7, 0, 0], [0, 10, 7], [4, 3, 1], [5, 1, 0]],
        &[[0, 1, 0], [3, 3, 0], [7, 0, 0], [6, 1, 0], [0, 10, 0], [7, 0, 0], [2, 3, 5], [4, 6, 10]],
        &[[2, 0, 0], [3, 3, 0], [7, 0, 0], [0, 4, 0], [7, 0, 0], [6, 0, 0], [0, 2, 0]],
    ];
    let compressed = [tars::gzip(&linked), zstd::encode_all(&linked[..], 1).unwrap()];
    let alone = [kinds, extended, named, linked, listed, inline]
        .into_iter()
        .chain(compressed)
        .map(|tar| seed(2, tar));
    alone.chain([seed(1, upper)]).chain(scripts.map(|script| seed(0, script.as_flattened()))).collect()
}
