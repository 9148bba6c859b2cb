//! The end-to-end suite checks these filesystems against a real kernel and `umoci`.

use std::io::Write;

use tar::EntryType::{self, Directory as Dir, Link, Regular, Symlink};

use super::*;

/// Each entry is a type, a path, and content or a link's target.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, path, text) in entries {
        let content = if *kind == Regular { text.as_bytes() } else { &[] };
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(*kind);
        header.set_mode(if *path == "private" { 0o700 } else { 0o755 });
        header.set_size(content.len() as u64);
        header.set_cksum();
        let link = Some(("linkpath", text.as_bytes())).filter(|_| *kind != Regular);
        archive.append_pax_extensions([("path", path.as_bytes())].into_iter().chain(link)).unwrap();
        archive.append(&header, content).unwrap();
    }
    archive.into_inner().unwrap()
}

struct Bench {
    converter: Converter,
    directory: tempfile::TempDir,
}

impl Bench {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            converter: Converter::new(
                Store::open(
                    &directory.path().join("store").to_string_lossy(),
                    &directory.path().join("staging"),
                )
                .unwrap(),
                directory.path(),
            ),
            directory,
        }
    }

    fn image(&self, blobs: &[Vec<u8>]) -> Result<Image> {
        let layers: Vec<_> = blobs.iter().map(|blob| Digest::of(blob)).collect();
        layers.iter().zip(blobs).try_for_each(|(digest, blob)| self.converter.convert(digest, &blob[..]))?;
        self.converter.assemble(&Recipe { layers, ..Recipe::default() })
    }

    /// One line for each name in the image's top layer.
    fn top(&self, blobs: &[Vec<u8>]) -> Vec<String> {
        fn list(directory: &Directory, prefix: &str, filesystem: &Stack, lines: &mut Vec<String>) {
            for (name, node) in &directory.children {
                let path = format!("{prefix}{}", String::from_utf8_lossy(name));
                lines.push(match node {
                    Node::Directory(child) => format!(
                        "{path}/ {:o}{}",
                        child.attributes.mode,
                        if child.opaque { " opaque" } else { "" }
                    ),
                    Node::Leaf(leaf) => match leaf.body {
                        Body::File { block, size, .. } => {
                            let content =
                                filesystem.read_range(u64::from(block) * erofs::BLOCK, size).unwrap();
                            format!("{path}={}", String::from_utf8(content).unwrap())
                        }
                        _ => format!("{path}@"),
                    },
                    _ => format!("-{path}"),
                });
                if let Node::Directory(child) = node {
                    list(child, &format!("{path}/"), filesystem, lines);
                }
            }
        }
        let top = self.image(blobs).unwrap().layers.pop().unwrap();
        let (filesystem, mut lines) = (
            Stack::default().with(&self.converter.reader().unwrap().file(&top.id, None).layer().unwrap(), 0),
            Vec::new(),
        );
        list(&self.tree(&filesystem), "", &filesystem, &mut lines);
        lines
    }

    fn tree(&self, filesystem: &Stack) -> Directory {
        let slot = self.converter.budget.slot(&None).unwrap();
        Metadata::fetch(filesystem, self.directory.path()).unwrap().tree(0, &mut slot.meter()).unwrap()
    }

    fn refusal(&self, blob: Vec<u8>) -> String {
        self.image(&[blob]).unwrap_err().to_string()
    }
}

#[test]
fn every_compression_gives_the_same_files() {
    let plain = tar(&[(Regular, "a", "one")]);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&plain).unwrap();
    let unpadded = plain[..3 * 512 + 3].to_vec();
    for blob in [gzip.finish().unwrap(), zstd::encode_all(&plain[..], 1).unwrap(), unpadded, plain] {
        assert_eq!(Bench::new().top(&[blob]), ["a=one"]);
    }
}

#[test]
fn no_path_leaves_the_root() {
    let layer = tar(&[
        (Regular, "../../a", "1"),
        (Symlink, "up", "../../.."),
        (Regular, "up/b", "2"),
        (Regular, "/c", "3"),
    ]);
    assert_eq!(Bench::new().top(&[layer]), ["a=1", "b=2", "c=3", "up@"]);
}

#[test]
fn a_whiteout_spares_its_own_layer() {
    let layer = tar(&[
        (Regular, ".wh.early", ""),
        (Dir, "early", ""),
        (Dir, "late", ""),
        (Regular, ".wh.late", ""),
        (Regular, "file", "kept"),
        (Regular, ".wh.file", ""),
        (Regular, ".wh.gone", ""),
    ]);
    assert_eq!(Bench::new().top(&[layer]), ["early/ 755 opaque", "file=kept", "-gone", "late/ 755 opaque"]);
}

#[test]
fn a_large_directory_spans_blocks() {
    let names: Vec<String> = (0..700).map(|n| format!("{n:04}{}", "x".repeat(n % 250))).collect();
    let layer = tar(&names.iter().map(|name| (Regular, name.as_str(), "")).collect::<Vec<_>>());
    assert_eq!(Bench::new().top(&[layer]), names.iter().map(|name| format!("{name}=")).collect::<Vec<_>>());
}

#[test]
fn the_repair_layer_holds_only_what_overlayfs_would_get_wrong() {
    let lower =
        tar(&[(Dir, "private", ""), (Regular, "data", "old"), (Dir, "usr", ""), (Symlink, "lib", "usr")]);
    let upper = tar(&[
        (Regular, "private/key", "k"),
        (Link, "copy", "data"),
        (Regular, "data", "new"),
        (Regular, "lib/so", "s"),
    ]);
    assert_eq!(
        Bench::new().top(&[lower, upper]),
        ["copy=old", "lib@", "private/ 700", "usr/ 755", "usr/so=s"]
    );
}

#[test]
fn layers_are_added_and_dropped_only_with_reason() {
    let count = |blobs: &[Vec<u8>]| Bench::new().image(blobs).unwrap().layers.len();
    assert_eq!(count(&[tar(&[(Dir, "a", "")]), tar(&[(Regular, "a/b", "")])]), 2);
    assert_eq!(count(&[tar(&[(Dir, "a", "")]), tar(&[(Regular, ".wh..wh..opq", "")])]), 1);
}

#[test]
fn bad_layers_are_refused_by_their_cause() {
    let (bench, good) = (Bench::new(), tar(&[(Regular, "a", &"x".repeat(2000))]));
    let cases = [
        (good[..2000].to_vec(), "ends in the middle"),
        (good[..1024].to_vec(), "ends in the middle"),
        (vec![b'x'; 4096], "fails its checksum"),
        (tar(&[(Regular, &"n".repeat(256), "")]), "255 bytes"),
        (tar(&[(Regular, &"d/".repeat(600), "")]), "512 directories"),
        (tar(&[(Symlink, "a", "a"), (Regular, "a/b", "")]), "40 symlinks"),
        (tar(&[(Regular, "a\0b", "")]), "NUL"),
        (tar(&[(Regular, ".", "")]), "replace the root"),
    ];
    for (blob, cause) in cases {
        let message = bench.refusal(blob);
        assert!(message.contains(cause), "{message}");
    }
    let mismatch = bench.converter.convert(&Digest::of(b"other"), &good[..]).unwrap_err();
    assert!(mismatch.to_string().starts_with("digest mismatch"), "{mismatch}");

    let count = |path: &str| std::fs::read_dir(bench.directory.path().join(path)).unwrap().count();
    assert_eq!(
        [count(""), count("staging/layers"), count("staging/conversions")],
        [2, 0, 0],
        "nothing but the empty shelves"
    );
    assert!(bench.refusal(tar(&[(Link, "a", "nowhere")])).contains("\"nowhere\", which is no file"));
}

#[test]
fn a_small_tar_cannot_imply_countless_directories() {
    let paths: Vec<_> = (0..2000).map(|number| format!("{number}/{}f", "d/".repeat(499))).collect();
    let layer = tar(&paths.iter().map(|path| (Regular, path.as_str(), "")).collect::<Vec<_>>());
    assert!(Bench::new().refusal(layer).contains("directories that its tar does not list"));
}

/// Of the one file in a layer, which has this PAX record.
fn attributes_with(key: &str, value: &str) -> Result<tree::Attributes> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    header.set_size(0);
    archive.append_pax_extensions([(key, value.as_bytes())]).unwrap();
    archive.append_data(&mut header, "a", std::io::empty()).unwrap();
    let bench = Bench::new();
    let id = &bench.image(&[archive.into_inner().unwrap()])?.layers[0].id;
    let filesystem = Stack::default().with(&bench.converter.reader()?.file(id, None).layer()?, 0);
    match &bench.tree(&filesystem).children[&b"a"[..]] {
        Node::Leaf(leaf) => Ok(leaf.attributes.clone()),
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_attributes_that_linux_can_name_are_stored() {
    let stored =
        |name: &str| attributes_with(&format!("SCHILY.xattr.{name}"), "1").map(|file| file.xattrs.len());
    for name in ["user.a", "system.posix_acl_access", &format!("user.{}", "n".repeat(250))] {
        assert_eq!(stored(name).unwrap(), 1, "{name}");
    }
    for name in ["user.", "security.", "user.a\0b", "system.posix_acl_access2", "system.posix_acl_default."] {
        assert_eq!(stored(name).unwrap(), 0, "{name}");
    }
    assert!(matches!(stored(&format!("user.{}", "n".repeat(251))), Err(Error::OverLimit(_))));
}

#[test]
fn a_fraction_of_a_second_has_its_times_sign() {
    for (text, time) in [
        ("1.25", (1, 250_000_000)),
        ("-1.25", (-2, 750_000_000)),
        ("-0.5", (-1, 500_000_000)),
        ("-3", (-3, 0)),
    ] {
        assert_eq!(attributes_with("mtime", text).unwrap().mtime, time, "{text}");
    }
    assert!(attributes_with("mtime", &format!("{}.5", i64::MIN)).is_err());
}

#[test]
fn a_sparse_file_reads_the_same_in_every_form_and_its_holes_take_no_room() {
    use std::os::unix::fs::FileExt;
    const SIZE: u64 = 100 << 30;
    // More extents than one header holds, and than one block of a map does.
    let places: Vec<u64> = (1..60).map(|number| (number << 30) + 700).collect();
    let forms: [&[&str]; 4] = [
        &["--format=gnu"],
        &["--format=pax", "--sparse-version=0.0"],
        &["--format=pax", "--sparse-version=0.1"],
        &["--format=pax", "--sparse-version=1.0"],
    ];
    for form in forms {
        let bench = Bench::new();
        let file = std::fs::File::create(bench.directory.path().join("holes")).unwrap();
        file.set_len(SIZE).unwrap();
        places.iter().for_each(|at| file.write_all_at(&at.to_le_bytes(), *at).unwrap());
        let mut tar = std::process::Command::new("tar");
        tar.args(["--create", "--sparse"]).args(form).arg("holes").current_dir(bench.directory.path());
        let image = bench.image(&[tar.output().unwrap().stdout]).unwrap();
        let layer = bench.converter.reader().unwrap().file(&image.layers[0].id, None).layer().unwrap();
        let filesystem = Stack::default().with(&layer, 0);
        let root = bench.tree(&filesystem);
        let Some(Node::Leaf(leaf)) = root.children.get(&b"holes"[..]) else { panic!("{form:?}") };
        let Body::File { block, size: SIZE, .. } = leaf.body else { panic!("{form:?}") };
        let read = |at| filesystem.read_range(u64::from(block) * erofs::BLOCK + at, 8).unwrap();
        assert!(places.iter().all(|at| read(*at) == at.to_le_bytes() && read(at + (1 << 20)) == [0; 8]));
    }
}
