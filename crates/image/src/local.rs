//! Images on the client's own disk: OCI layouts, OCI archives and `docker save` archives.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::compression::{decompress, first_bytes, is_compressed};
use crate::oci::{self, Config, Descriptor, Document, Documents, MAX_DOCUMENT};
use crate::{Digest, Error, Recipe, Result};

pub struct LocalImage {
    pub recipe: Recipe,
    /// In the recipe's order.
    pub layers: Vec<LocalLayer>,
    /// The name that the image was saved under, or else its file's.
    pub name: String,
    _files: Arc<Files>,
}

/// A range of a file.
#[derive(Clone)]
pub struct LocalLayer {
    path: PathBuf,
    offset: u64,
    size: u64,
}

impl LocalLayer {
    pub fn open(&self) -> io::Result<io::Take<File>> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        Ok(file.take(self.size))
    }
}

impl LocalImage {
    /// Opens `oci:DIR[:TAG]`, `oci-archive:FILE[:TAG]` or `docker-archive:FILE[:NAME]`. Anything else is `None`.
    pub async fn open(reference: &str) -> Result<Option<Self>> {
        let Some((transport @ ("oci" | "oci-archive" | "docker-archive"), rest)) = reference.split_once(':')
        else {
            return Ok(None);
        };
        // Both a path and a tag may hold colons: the longest path that exists wins.
        let splits = rest.rmatch_indices(':').map(|(at, _)| (&rest[..at], Some(&rest[at + 1..])));
        let (path, tag) = std::iter::once((rest, None))
            .chain(splits)
            .find(|(path, _)| Path::new(path).exists())
            .ok_or_else(|| Error::NotFound(format!("{rest} does not exist: check the path")))?;
        let path = Path::new(path).canonicalize()?;
        let files = if path.is_dir() { Files::Directory(path.clone()) } else { Files::index_archive(&path)? };

        let (recipe, layers, saved_name) = if transport == "docker-archive" {
            docker_image(&files, tag)?
        } else {
            oci_image(&files, tag).await?
        };
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let stem =
            [".gz", ".zst", ".tgz", ".tar"].iter().fold(&*file_name, |name, end| name.trim_end_matches(end));
        let name = match saved_name {
            Some(name) if name.contains([':', '/']) => name,
            Some(tag) => format!("{stem}:{tag}"),
            None => stem.to_owned(),
        };
        Ok(Some(Self { recipe, layers, name, _files: files.into() }))
    }

    /// Opens every image of a `docker save` archive, once for each of its names. An image that has none gets an empty one.
    pub fn open_saved(path: &Path) -> Result<Vec<Self>> {
        let files = Arc::new(Files::index_archive(path)?);
        let mut images = Vec::new();
        for saved in oci::parse::<Vec<Saved>>(&files.read("manifest.json")?, "manifest.json")? {
            let (recipe, layers) = saved.open(&files)?;
            for name in saved.repo_tags.filter(|names| !names.is_empty()).unwrap_or(vec![String::new()]) {
                images.push(Self {
                    recipe: recipe.clone(),
                    layers: layers.clone(),
                    name,
                    _files: files.clone(),
                });
            }
        }
        Ok(images)
    }
}

type Found = (Recipe, Vec<LocalLayer>, Option<String>);

async fn oci_image(files: &Files, tag: Option<&str>) -> Result<Found> {
    let mut index: Document = oci::parse(&files.read("index.json")?, "index.json")?;
    let names = |manifest: &Descriptor| {
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        keys.iter().filter_map(|key| manifest.annotations.get(*key).cloned()).collect()
    };
    let mut manifests = index.manifests.unwrap_or_default();
    if manifests.iter().any(Descriptor::is_for_our_platform) {
        manifests.retain(Descriptor::is_for_our_platform);
    }
    let (manifest, name) = choose(manifests, tag, names)?;
    index.manifests = Some(vec![manifest]);
    let recipe = oci::resolve(index, files).await?;
    if recipe.overlaybd.is_some() {
        return Err(Error::Invalid(
            "an image in overlaybd's format runs from a registry: push it to one, and pull that".into(),
        ));
    }
    let layers = recipe.layers.iter().map(|digest| files.find(&blob_path(digest))).collect::<Result<_>>()?;
    Ok((recipe, layers, name))
}

fn docker_image(files: &Files, tag: Option<&str>) -> Result<Found> {
    let images: Vec<Saved> = oci::parse(&files.read("manifest.json")?, "manifest.json")?;
    let (image, name) = choose(images, tag, |image| image.repo_tags.clone().unwrap_or_default())?;
    image.open(files).map(|(recipe, layers)| (recipe, layers, name))
}

/// An image in the manifest of a `docker save` archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

impl Saved {
    fn open(&self, files: &Files) -> Result<(Recipe, Vec<LocalLayer>)> {
        let bytes = files.read(&self.config)?;
        digest_in_name(&self.config)
            .map(|digest| digest.expect(&Digest::of(&bytes), "the image's configuration"))
            .transpose()?;
        let config: Config = oci::parse(&bytes, "the image's configuration")?;
        let plain_digests = config.rootfs.diff_ids.clone().unwrap_or_default();
        if plain_digests.len() != self.layers.len() {
            return Err(Error::damaged("its manifest and its configuration list different layers"));
        }

        let mut digests = Vec::new();
        let mut layers = Vec::new();
        for (path, plain_digest) in self.layers.iter().zip(plain_digests) {
            let layer = files.find(path)?;
            digests.push(match digest_in_name(path) {
                _ if !is_compressed(&first_bytes(&mut layer.open()?)?) => plain_digest,
                Some(digest) => digest,
                None => {
                    let plain = Digest::of_stream(decompress(layer.open()?)?).map_err(Error::damaged)?;
                    plain_digest.expect(&plain, "a layer")?;
                    Digest::of_stream(layer.open()?)?
                }
            });
            layers.push(layer);
        }
        Ok((config.into_recipe(digests)?, layers))
    }
}

/// Picks the image called `wanted`, or else the only image.
fn choose<T>(
    mut images: Vec<T>,
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<(T, Option<String>)> {
    let position = match wanted {
        Some(wanted) => images.iter().position(|image| names(image).iter().any(|name| name == wanted)),
        None => (images.len() == 1).then_some(0),
    };
    let Some(position) = position else {
        let known: Vec<_> = images.iter().flat_map(names).collect();
        return Err(Error::NotFound(format!(
            "choose an image by ending the path with one of its tags: {known:?}"
        )));
    };
    let image = images.swap_remove(position);
    let name = wanted.map(str::to_owned).or_else(|| names(&image).into_iter().next());
    Ok((image, name))
}

fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

/// Tools name members `HEX`, `HEX.json`, `HEX.tar.gz` or `sha256:HEX`.
fn digest_in_name(path: &str) -> Option<Digest> {
    let hex = path.rsplit(['/', ':']).next()?.split('.').next()?;
    format!("sha256:{hex}").try_into().ok()
}

enum Files {
    Directory(PathBuf),
    Archive { members: HashMap<PathBuf, LocalLayer>, _decompressed: Option<NamedTempFile> },
}

impl Files {
    fn index_archive(path: &Path) -> Result<Self> {
        let mut decompressed = None;
        if is_compressed(&first_bytes(&mut File::open(path)?)?) {
            let plain = decompressed.insert(NamedTempFile::new()?);
            io::copy(&mut decompress(File::open(path)?)?, plain).map_err(|error| {
                if error.raw_os_error().is_some() { error.into() } else { Error::damaged(error) }
            })?;
        }
        let path = decompressed.as_ref().map_or(path, NamedTempFile::path);
        let length = path.metadata()?.len();
        let not_a_tar = |_| Error::damaged("it is cut short, or is no tar file");

        let mut members = HashMap::new();
        let mut links = Vec::new();
        for entry in tar::Archive::new(File::open(path)?).entries_with_seek()? {
            let entry = entry.map_err(not_a_tar)?;
            let name = normalize(&entry.path().map_err(not_a_tar)?);
            let member =
                LocalLayer { path: path.into(), offset: entry.raw_file_position(), size: entry.size() };
            if member.offset.saturating_add(member.size) > length {
                return Err(Error::damaged(format!("it ends in the middle of {}", name.display())));
            }
            // `docker save` stores a repeated layer as a link to the first.
            match entry.link_name().map_err(not_a_tar)? {
                Some(target) if entry.header().entry_type().is_symlink() => {
                    links.push((name.join("..").join(target), name))
                }
                Some(target) => links.push((target.into(), name)),
                None => drop(members.insert(name, member)),
            }
        }
        for (target, name) in links {
            members.extend(members.get(&normalize(&target)).cloned().map(|member| (name, member)));
        }
        Ok(Self::Archive { members, _decompressed: decompressed })
    }

    fn find(&self, name: &str) -> Result<LocalLayer> {
        let found = match self {
            Self::Archive { members, .. } => members.get(&normalize(name.as_ref())).cloned(),
            Self::Directory(root) => {
                let path = root.join(normalize(name.as_ref()));
                path.metadata().ok().map(|metadata| LocalLayer { path, offset: 0, size: metadata.len() })
            }
        };
        let problem = match name {
            "index.json" => "it has no index.json (for `docker save` files write docker-archive:)",
            "manifest.json" => "it has no manifest.json (for OCI archives write oci-archive:)",
            _ => &format!("{name} is missing"),
        };
        found.ok_or_else(|| Error::damaged(problem))
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let member = self.find(name)?;
        if member.size > MAX_DOCUMENT {
            return Err(Error::OverLimit(format!("{name} is over the limit of 8 MiB")));
        }
        let mut bytes = Vec::new();
        member.open()?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl Documents for Files {
    async fn fetch(&self, _: &str, digest: &Digest) -> Result<Vec<u8>> {
        self.read(&blob_path(digest))
    }
}

/// A relative path that stays inside its root.
fn normalize(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}
