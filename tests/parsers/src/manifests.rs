//! The store's documents, OCI's, and references to images.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;

use aenv_image::{Digest, Error, LocalImage, Reference, Settings};
use aenv_store::{Shelf, Store};
use aenv_types::{Holder, Id, LayerKind, Snapshot};
use futures_util::FutureExt;
use tar::EntryType::{Regular, Symlink};

use crate::{MIB, memory, seed, tars};

const LAYER: &str = "a layer";

pub fn check(input: &[u8]) -> bool {
    let Some((mode, rest)) = input.split_first() else { return false };
    let text = String::from_utf8_lossy(rest);
    match mode % 8 {
        0 => document(Shelf::Manifests, rest),
        1 => document(Shelf::Roots, rest),
        2 => document(Shelf::Conversions, rest),
        3 => reference(&text),
        4 => archive("oci-archive", &packed(&text, "index.json")),
        5 => archive("docker-archive", &packed(&text, "manifest.json")),
        6 => archive("oci-archive", &tars::mended(rest)),
        _ => archive("docker-archive", &tars::mended(rest)),
    }
}

fn checksum(content: &[u8]) -> String {
    format!(r#","crc32c":"{:08x}"}}"#, crc32c::crc32c(content))
}

fn document(shelf: Shelf, bytes: &[u8]) -> bool {
    let home = tempfile::tempdir().unwrap();
    let store =
        Store::open(&home.path().join("store").to_string_lossy(), &home.path().join("staging")).unwrap();
    let [id, copy] = ["id", "copy"].map(|id| Id::try_from(id.to_owned()).unwrap());
    let limit = 16384 + 256 * bytes.len();
    if shelf == Shelf::Roots {
        fs::write(home.path().join("store/roots/id"), bytes).unwrap();
        let Ok(Some(root)) = memory::within(limit, || store.root(&id)) else { return false };
        store.put_root(&copy, &root).unwrap();
        let again = store.root(&copy).unwrap().unwrap();
        assert_eq!(again.manifests, root.manifests);
        // A record may hold fractions, whose last digit JSON does not keep.
        if !matches!(root.holder, Holder::Template(_) | Holder::PausedSandbox(_)) {
            assert_eq!(format!("{again:?}"), format!("{root:?}"));
        }
    } else {
        store.put_with(shelf, &id, |file| file.write_all(bytes)).unwrap();
    }
    if shelf == Shelf::Conversions {
        let Ok(Some(conversion)) = memory::within(limit, || store.conversion(&id)) else { return false };
        store.put_conversion(&copy, &conversion).unwrap();
        assert_eq!(format!("{:?}", store.conversion(&copy).unwrap().unwrap()), format!("{conversion:?}"));
    } else if shelf == Shelf::Manifests {
        let Ok(snapshot) = memory::within(limit, || store.manifest(&id.clone().into())) else { return false };
        assert_eq!(store.manifest(&store.put_manifest(&snapshot).unwrap()).unwrap(), snapshot);
        is_usable(&snapshot);
    }
    let (content, end) = bytes.split_at(bytes.len().saturating_sub(checksum(b"").len()));
    assert!(
        !end.starts_with(br#","crc32c":"#) || end == checksum(content).as_bytes(),
        "a wrong checksum passed"
    );
    true
}

fn is_usable(Snapshot { image, disk, memory, .. }: &Snapshot) {
    let (layers, mut end) = (image.on_drive(memory.as_ref()), 0);
    for &(offset, layer) in layers.iter().filter(|(_, layer)| layer.kind != LayerKind::DiskChanges) {
        // What does not fit a drive lies at its very end, where nothing is read.
        assert!(offset >= end && (offset % MIB as u64 == 0 || offset == u64::MAX));
        end = offset.saturating_add(layer.size);
    }
    for id in layers.iter().map(|(_, layer)| &layer.id).chain(disk) {
        assert_eq!(Path::new(id.as_str()).file_name(), Some(id.as_str().as_ref()));
    }
}

fn reference(text: &str) -> bool {
    let Ok(reference) = text.parse::<Reference>() else { return false };
    let (shown, repository) = (reference.to_string(), reference.repository());
    assert_eq!(shown.parse::<Reference>().unwrap().to_string(), shown);
    assert!(!repository.contains(['?', '#', '@', '%', '\\', ' ']), "{repository}");
    assert!(repository.split('/').all(|part| !matches!(part, "" | "." | "..")), "{repository}");
    true
}

/// An archive with a member for each line, the last being `top`. `@N` is the digest of line N, and `@0` a layer's, so
/// that a changed document is still found.
fn packed(lines: &str, top: &str) -> Vec<u8> {
    let mut blobs = vec![LAYER.to_owned()];
    let mut digests = vec![Digest::of(LAYER.as_bytes())];
    for line in lines.lines().take(5) {
        let fill =
            |line: String, (at, digest): (usize, &Digest)| line.replace(&format!("@{at}"), digest.hex());
        let blob = digests.iter().enumerate().fold(line.to_owned(), fill);
        digests.push(Digest::of(blob.as_bytes()));
        blobs.push(blob);
    }
    let mut paths: Vec<_> = digests.iter().map(|digest| format!("blobs/sha256/{}", digest.hex())).collect();
    let link = format!("../{}", paths[0]);
    *paths.last_mut().unwrap() = top.into();
    let members = paths.iter().zip(&blobs).map(|(path, blob)| (Regular, path.as_str(), blob.as_str()));
    tars::of(&members.chain([(Symlink, "again/layer.tar", link.as_str())]).collect::<Vec<_>>())
}

fn archive(transport: &str, bytes: &[u8]) -> bool {
    if tars::is_large(bytes) {
        return false;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let reference = format!("{transport}:{}", file.path().display());
    // Local files are never waited for.
    let open = || LocalImage::open(&reference).now_or_never().unwrap();
    let image = match memory::within(4 * MIB + 256 * bytes.len(), open) {
        Ok(image) => image.unwrap(),
        Err(error) => {
            assert!(!matches!(error, Error::Io(_) | Error::Registry(_)), "the input is to blame: {error}");
            return false;
        }
    };
    assert!(image.layers.len() == image.recipe.layers.len() && image.layers.len() <= 250);
    for layer in &image.layers {
        let mut content = layer.open().unwrap();
        content.read_to_end(&mut Vec::new()).unwrap();
        assert_eq!(content.limit(), 0, "a layer lies outside its archive");
    }
    let defaults = image.recipe.config.defaults();
    assert_eq!(Settings::from(defaults.clone()).defaults(), defaults);
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let snapshot = r#"{"version":1,"shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"image":{"layers":[
        {"id":"a","size":4096},{"id":"b","size":9999999999999999999,"foreign":{"repository":"r.test/a",
        "blobs":[{"digest":"d","size":1}],"filesystem":"ext4","owner":"o"}},{"id":"c","size":1000000000000000000}],
        "defaults":{"env":{"A":"1"},"user":"me","working_dir":null,"entrypoint":["e"],"cmd":["c"]},
        "start":{"argv":["a"],"ready":[{"command":"c"},{"port":1},{"http":{"port":1,"path":"/","status":200}}]}},
        "disk":["c"],"memory":{"layers":["d"],"state":"e","platform":{"vmm":"v","cpu":"c"},
        "modules":{"id":"m","size":1}},"added":{"memory_bytes":1,"disk_bytes":2}"#;
    let ended = r#"{"version":1,"manifests":["a"],
        "holder":{"ended":{"at":{"secs_since_epoch":1700000000,"nanos_since_epoch":1}}}"#;
    let template = r#"{"version":1,"manifests":[],"holder":{"template":{"names":["a",1,null]}}"#;
    let conversion = r#"{"version":1,"layer":"a","size":1,"may_need_repair":true,"hides_all_below":false"#;
    let documents = [(0, snapshot), (1, ended), (1, template), (2, conversion)];
    let mut seeds: Vec<_> = documents
        .into_iter()
        .flat_map(|(mode, open)| {
            ["}".into(), checksum(open.as_bytes())].map(|end| seed(mode, format!("{open}{end}")))
        })
        .collect();

    let config = concat!(
        r#"{"os":"linux","architecture":"amd64","rootfs":{"diff_ids":["sha256:@0","sha256:@0"]},"#,
        r#""config":{"Env":["A=1","B"],"User":"","WorkingDir":"/w","Entrypoint":null,"Cmd":["sh"]}}"#,
    );
    let manifest = concat!(
        r#"{"config":{"digest":"sha256:@1"},"layers":[{"digest":"sha256:@0","size":7,"annotations":{"#,
        r#""containerd.io/snapshot/overlaybd/blob-digest2":"d","containerd.io/snapshot/overlaybd/blob-fs-type":"ext4"}}]}"#,
    );
    let platforms = concat!(
        r#"{"manifests":[{"digest":"sha256:@0","platform":{"os":"linux","architecture":"arm64"}},"#,
        r#"{"digest":"sha256:@2","platform":{"os":"linux","architecture":"amd64"}}]}"#,
    );
    let top =
        r#"{"manifests":[{"digest":"sha256:@3","annotations":{"org.opencontainers.image.ref.name":"1"}}]}"#;
    let saved =
        r#"[{"Config":"blobs/sha256/@1","RepoTags":["a:1"],"Layers":["blobs/sha256/@0","again/layer.tar"]}]"#;
    let (oci, docker) = ([config, manifest, platforms, top].join("\n"), [config, saved].join("\n"));
    seeds.extend([
        seed(3, "ubuntu"),
        seed(3, format!("docker://[::1]:5000/a/b:1@{}", Digest::of(b""))),
        seed(4, &oci),
        seed(5, &docker),
        seed(6, packed(&oci, "index.json")),
        seed(7, packed(&docker, "manifest.json")),
        seed(7, tars::gzip(&packed(&docker, "manifest.json"))),
    ]);
    seeds
}
