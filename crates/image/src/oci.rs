//! The OCI documents that describe an image, and the walk from an index down to its layers.
//!
//! The types are more lenient than the specification, because real images leave out fields that it requires.

use std::collections::BTreeMap;

use aenv_guest_protocol::environment;
use aenv_types::{Blob, ContainerDefaults, Defaults, HealthCheck};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Result};

pub(crate) const MAX_DOCUMENT: u64 = 8 << 20;
/// A Linux disk has at most 255 partitions, and a few are kept for our own layers.
const MAX_LAYERS: usize = 250;
const OVERLAYBD: &str = "containerd.io/snapshot/overlaybd/";

/// All that a template needs of an image, apart from the bytes of its layers.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// Lowest first.
    pub layers: Vec<Digest>,
    pub config: Settings,
    /// Set for an image in overlaybd's format, which is read from its registry on demand. `layers` is then empty.
    pub overlaybd: Option<Overlaybd>,
}

#[derive(Clone, Debug)]
pub struct Overlaybd {
    /// Lowest first.
    pub blobs: Vec<Blob>,
    pub filesystem: String,
}

/// The `config` object of an image's configuration. Docker writes `null` and `""` for what is unset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exposed_ports: Option<Set>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volumes: Option<Set>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
    /// This and the next two are Docker's additions to the specification.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthcheck: Option<HealthCheck>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_build: Option<Vec<String>>,
}

/// Go writes a set as an object whose values are empty objects.
type Set = BTreeMap<String, Option<BTreeMap<String, ()>>>;

impl Recipe {
    pub(crate) fn check(&self) -> Result<()> {
        environment::check_defaults(&self.config.defaults().env)
            .map_err(|error| Error::OverLimit(format!("in the image's configuration, {error}")))?;
        match self.overlaybd.as_ref().map_or(self.layers.len(), |image| image.blobs.len()) {
            ..=MAX_LAYERS => Ok(()),
            count => Err(Error::OverLimit(format!(
                "{count} layers are over the limit of {MAX_LAYERS}: squash the image"
            ))),
        }
    }
}

impl Settings {
    pub fn defaults(&self) -> Defaults {
        let pairs = self.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let set = |value: &Option<String>| value.clone().filter(|value| !value.is_empty());
        let members = |set: &Option<Set>| set.iter().flatten().map(|(member, _)| member.clone()).collect();
        Defaults {
            env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            user: set(&self.user),
            working_dir: set(&self.working_dir),
            entrypoint: self.entrypoint.clone().unwrap_or_default(),
            cmd: self.cmd.clone().unwrap_or_default(),
            shell: self.shell.clone().unwrap_or_default(),
            on_build: self.on_build.clone().unwrap_or_default(),
            container: Box::new(ContainerDefaults {
                labels: self.labels.clone().unwrap_or_default(),
                exposed_ports: members(&self.exposed_ports),
                volumes: members(&self.volumes),
                stop_signal: set(&self.stop_signal),
                health_check: self.healthcheck.clone(),
            }),
        }
    }
}

impl From<Defaults> for Settings {
    fn from(
        Defaults { env, user, working_dir, entrypoint, cmd, shell, on_build, container }: Defaults,
    ) -> Self {
        let env = Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect());
        let [entrypoint, cmd, shell, on_build] =
            [entrypoint, cmd, shell, on_build].map(|words| Some(words).filter(|words| !words.is_empty()));
        let ContainerDefaults { labels, exposed_ports, volumes, stop_signal, health_check: healthcheck } =
            *container;
        let labels = Some(labels).filter(|labels| !labels.is_empty());
        let [exposed_ports, volumes] = [exposed_ports, volumes].map(|members| {
            (!members.is_empty()).then(|| members.into_iter().map(|it| (it, Some(BTreeMap::new()))).collect())
        });
        Self {
            env,
            user,
            working_dir,
            entrypoint,
            cmd,
            labels,
            exposed_ports,
            volumes,
            stop_signal,
            healthcheck,
            shell,
            on_build,
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct Descriptor {
    pub(crate) digest: Digest,
    #[serde(default)]
    size: u64,
    platform: Option<Platform>,
    #[serde(default)]
    pub(crate) annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    fn is_ours(&self) -> bool {
        matches!(self.os.as_str(), "linux" | "") && matches!(self.architecture.as_str(), "amd64" | "")
    }
}

impl Descriptor {
    fn overlaybd(&self, key: &str) -> Option<&str> {
        self.annotations.get(&format!("{OVERLAYBD}{key}")).map(String::as_str)
    }

    pub(crate) fn is_for_our_platform(&self) -> bool {
        self.platform.as_ref().is_none_or(Platform::is_ours)
    }
}

/// An index, which has `manifests`, or a manifest, which has the rest.
#[derive(Deserialize)]
pub(crate) struct Document {
    pub(crate) manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    #[serde(default)]
    pub(crate) rootfs: RootFs,
}

#[derive(Default, Deserialize)]
pub(crate) struct RootFs {
    pub(crate) diff_ids: Option<Vec<Digest>>,
}

impl Config {
    pub(crate) fn into_recipe(self, layers: Vec<Digest>) -> Result<Recipe> {
        if !self.platform.is_ours() {
            return Err(other_platforms([&self.platform].into_iter()));
        }
        let recipe = Recipe { layers, config: self.config.unwrap_or_default(), overlaybd: None };
        recipe.check().map(|()| recipe)
    }
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes)).map_err(|error| {
        Error::Invalid(format!("{what} is malformed: {error}; export or build the image again"))
    })
}

/// A source of an image's documents: a registry or an OCI layout.
pub(crate) trait Documents {
    /// `kind` is "manifests" or "blobs", as in a registry's URLs.
    async fn fetch(&self, kind: &str, digest: &Digest) -> Result<Vec<u8>>;
}

/// Follows `document` down to this platform's image, checking every digest on the way.
pub(crate) async fn resolve(mut document: Document, source: &impl Documents) -> Result<Recipe> {
    // This loop ends, because a cycle would need a document to contain its own digest.
    while let Some(manifests) = &document.manifests {
        let Some(ours) = manifests.iter().find(|manifest| manifest.is_for_our_platform()) else {
            return Err(other_platforms(manifests.iter().filter_map(|manifest| manifest.platform.as_ref())));
        };
        let bytes = source.fetch("manifests", &ours.digest).await?;
        ours.digest.expect(&Digest::of(&bytes), "the manifest")?;
        document = parse(&bytes, "the manifest")?;
    }
    let (Some(config), layers) = (document.config, document.layers.unwrap_or_default()) else {
        return Err(Error::Invalid(
            "the manifest is not in the OCI or Docker v2 form: push the image again".into(),
        ));
    };
    let bytes = source.fetch("blobs", &config.digest).await?;
    config.digest.expect(&Digest::of(&bytes), "the image's configuration")?;
    let overlaybd = overlaybd(&layers)?;
    let digests = layers.into_iter().map(|layer| layer.digest).collect();
    let recipe = parse::<Config>(&bytes, "the image's configuration")?.into_recipe(digests)?;
    Ok(if overlaybd.is_some() { Recipe { layers: Vec::new(), overlaybd, ..recipe } } else { recipe })
}

fn overlaybd(layers: &[Descriptor]) -> Result<Option<Overlaybd>> {
    if layers.iter().all(|layer| layer.overlaybd("blob-digest").is_none()) {
        return Ok(None);
    }
    // An acceleration layer holds a prefetch trace, and no part of the disk.
    let layers: Vec<_> =
        layers.iter().filter(|layer| layer.overlaybd("acceleration-layer").is_none()).collect();
    let filesystem = layers.iter().rev().find_map(|layer| layer.overlaybd("blob-fs-type")).unwrap_or("ext4");
    let is_native = |layer: &&Descriptor| {
        layer.overlaybd("blob-digest").is_some() && layer.overlaybd("turbo-oci/target-digest").is_none()
    };
    if !layers.iter().all(is_native) || !matches!(filesystem, "ext4" | "erofs") {
        return Err(Error::Invalid(
            "of overlaybd images, only those that are wholly native and hold ext4 or EROFS run: pull the original".into(),
        ));
    }
    let blobs =
        layers.iter().map(|layer| Blob { digest: layer.digest.to_string(), size: layer.size }).collect();
    Ok(Some(Overlaybd { blobs, filesystem: filesystem.into() }))
}

fn other_platforms<'a>(offered: impl Iterator<Item = &'a Platform>) -> Error {
    let offered: Vec<_> =
        offered.map(|platform| format!("{}/{}", platform.os, platform.architecture)).collect();
    Error::Invalid(format!("the image is for [{}]: build it for linux/amd64", offered.join(", ")))
}
