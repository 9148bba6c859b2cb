//! The snapshot manifest. Templates, checkpoints, paused sandboxes, fork points and base snapshots are all this.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Id, LayerId, Platform};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub shape: Shape,
    pub image: Image,
    /// The writable disk's layers, lowest first. With none, a sandbox gets a newly formatted disk.
    pub disk: Vec<LayerId>,
    /// With none, a sandbox starts from a base snapshot.
    pub memory: Option<Memory>,
    #[serde(default, skip_serializing_if = "Added::is_nothing")]
    pub added: Added,
}

impl Snapshot {
    /// The layers that a restore reads. The later a layer comes, the fewer other snapshots have it.
    pub fn layers(&self) -> Vec<LayerId> {
        let (image, memory) = (self.image.layers.iter().map(|layer| &layer.id), self.memory.iter());
        image.chain(&self.disk).chain(memory.flat_map(|memory| &memory.layers)).cloned().collect()
    }

    /// See [`Memory::is_synced`].
    #[must_use]
    pub fn synced_if(mut self, is_synced: bool) -> Self {
        self.memory.iter_mut().for_each(|memory| memory.is_synced |= is_synced);
        self
    }

    /// For a build's template: the snapshot in which its start command can run anew.
    pub fn before_start(&self) -> Option<Self> {
        let memory = self.memory.as_ref().filter(|_| self.image.start.is_some())?;
        // Release 0.1.0 kept only the disk on which the command had run.
        let disk = memory.disk_before_start.clone().or(memory.is_synced.then(|| self.disk.clone()))?;
        Some(Self { disk, memory: None, ..self.clone() })
    }

    /// Whether a reader of the manifest's first version would misread it.
    pub fn needs_version_2(&self) -> bool {
        let is_new = |it: &ImageLayer| !it.kind.is_image() || it.added.iter().any(|it| it.path.is_none());
        self.image.has_services
            || self.image.layers.iter().any(is_new)
            || self.memory.iter().any(|memory| memory.modules_at.is_some())
    }

    /// Whether its disk has all of its files.
    pub fn is_whole_on_disk(&self) -> bool {
        self.memory.as_ref().is_none_or(|memory| memory.is_synced)
    }
}

/// What a capture stored that the one before had not, before compression.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Added {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

impl Added {
    fn is_nothing(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl Shape {
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_mib) << 20
    }
}

impl Default for Shape {
    fn default() -> Self {
        Self { vcpus: 1, memory_mib: 1024, disk_mib: 20 << 10 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// Lowest first.
    pub layers: Vec<ImageLayer>,
    pub defaults: Defaults,
    /// For the builds that start from this one, and for sandboxes that cannot use the template's memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
    /// If so, the sandbox's own root is empty, and the images that have joined it are its services'.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_services: bool,
}

/// One filesystem of `size` bytes: EROFS in the stored layer `id`, unless it is registry-backed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageLayer {
    pub id: LayerId,
    pub size: u64,
    #[serde(default, rename = "foreign", skip_serializing_if = "Option::is_none")]
    pub registry_image: Option<RegistryImage>,
    /// If so, it is the lowest layer of another image, which was added to a sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub added: Option<Placing>,
    #[serde(default, skip_serializing_if = "LayerKind::is_image")]
    pub kind: LayerKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerKind {
    #[default]
    Image,
    /// The lowest layer of a build's disk, which has the build's files in its upper directory.
    Disk,
    /// A later layer of that disk. It has the same place on the drive as the layer before it.
    DiskChanges,
}

impl LayerKind {
    fn is_image(&self) -> bool {
        *self == Self::Image
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placing {
    /// Where that image's root shows. With none, only services use it.
    pub path: Option<String>,
    /// Names its directories on the disk. With a path it is random, so that an earlier guest cannot have prepared them.
    pub id: Id,
}

/// An image in overlaybd's format, which stays in its registry.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RegistryImage {
    /// It includes the registry's host.
    pub repository: String,
    /// Lowest first. Together they are the filesystem.
    pub blobs: Vec<Blob>,
    pub filesystem: String,
    /// Whose login reads it. Owners share neither logins nor cached bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blob {
    pub digest: String,
    pub size: u64,
}

impl RegistryImage {
    /// What the login for its repository is saved under.
    pub fn login_name(&self) -> Id {
        Id::derived_for(self.owner.as_deref(), &[self.repository.as_bytes()])
    }

    /// What a blob is cached under. Its digest cannot be checked on a part, so no other registry may supply it.
    pub fn id_of(&self, blob: &Blob) -> LayerId {
        Id::derived_for(self.owner.as_deref(), &[self.repository.as_bytes(), blob.digest.as_bytes()]).into()
    }
}

/// What a command gets unless it asks otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    /// The rest are the image's. Builds, exports and containers use them, and other sandboxes do not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    /// What runs a Dockerfile's commands. If it is empty, that is `/bin/sh -c`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    /// The instructions that a Dockerfile runs first if it builds on this image.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on_build: Vec<String>,
    #[serde(default, skip_serializing_if = "ContainerDefaults::is_empty")]
    pub container: Box<ContainerDefaults>,
}

/// The parts of an image's configuration that only Docker's API uses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerDefaults {
    pub labels: BTreeMap<String, String>,
    /// Each is like `80/tcp`.
    pub exposed_ports: BTreeSet<String>,
    pub volumes: BTreeSet<String>,
    pub stop_signal: Option<String>,
    pub health_check: Option<HealthCheck>,
}

impl ContainerDefaults {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// In the form that images and Docker's API have. Times are in nanoseconds, and zero stands for the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct HealthCheck {
    /// `NONE`, or `CMD` or `CMD-SHELL` and then the command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_period: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_interval: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
}

impl Defaults {
    /// The arguments that run `command` as a Dockerfile's shell form does.
    pub fn in_shell(&self, command: &str) -> Vec<String> {
        let shell = if self.shell.is_empty() { &["/bin/sh".into(), "-c".into()][..] } else { &self.shell };
        [shell, &[command.into()]].concat()
    }

    /// What Docker would start. Docker does not run it to build an image, so its failure must not fail a build.
    pub fn start(&self) -> Start {
        Start {
            argv: [&self.entrypoint[..], &self.cmd].concat(),
            user: self.user.clone().or(Some("0".into())),
            working_dir: self.working_dir.clone().or(Some("/".into())),
            ready: Vec::new(),
            may_fail: true,
        }
    }
}

/// What a build leaves running in a template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// With none, the build only waits.
    pub argv: Vec<String>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    /// All must hold before the memory is captured. With none, the command gets a moment to settle.
    #[serde(default)]
    pub ready: Vec<Ready>,
    /// If so, a command that fails only leaves the template with nothing running.
    #[serde(default)]
    pub may_fail: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ready {
    /// This shell command succeeds.
    Command(String),
    /// This TCP port accepts a connection.
    Port(u16),
    /// A GET of this port has this status.
    Http { port: u16, path: String, status: u16 },
}

/// A layer's place on a drive.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub layer: LayerId,
    pub offset: u64,
    #[serde(default, rename = "foreign")]
    pub registry_image: Option<RegistryImage>,
}

impl Image {
    /// Lays the layers end to end, with the modules of `memory` among them. Returns each with its offset. A guest's
    /// memory holds these offsets, so the rule is part of the format.
    pub fn on_drive<'a>(&'a self, memory: Option<&'a Memory>) -> Vec<(u64, &'a ImageLayer)> {
        let position = memory.and_then(|memory| memory.modules_at).unwrap_or(usize::MAX);
        let (before, after) = self.layers.split_at(position.min(self.layers.len()));
        let (mut offset, mut end) = (0, 0u64);
        let place = |layer: &'a ImageLayer| {
            if layer.kind != LayerKind::DiskChanges {
                offset = end.checked_next_multiple_of(1 << 20).unwrap_or(u64::MAX);
                end = offset.saturating_add(layer.size);
            }
            (offset, layer)
        };
        before
            .iter()
            .chain(memory.and_then(|memory| memory.modules.as_ref()))
            .chain(after)
            .map(place)
            .collect()
    }

    pub fn placements(&self, memory: Option<&Memory>) -> Vec<Placement> {
        let placement = |(offset, layer): (u64, &ImageLayer)| Placement {
            layer: layer.id.clone(),
            offset,
            registry_image: layer.registry_image.clone(),
        };
        self.on_drive(memory).into_iter().map(placement).collect()
    }

    /// The layers of the image that was added as `id`.
    pub fn added(&self, id: &str) -> Option<&[ImageLayer]> {
        let mut images = self.layers.chunk_by(|_, next| next.added.is_none());
        images.find(|layers| layers[0].added.as_ref().is_some_and(|placing| placing.id.as_str() == id))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// Lowest first.
    pub layers: Vec<LayerId>,
    /// The VMM's own record of vCPUs and devices.
    pub state: Id,
    pub platform: Platform,
    /// The modules of the kernel in this memory. On the drive they follow the image's layers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modules: Option<ImageLayer>,
    /// If images have joined the running guest, they follow the modules. This many layers come before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modules_at: Option<usize>,
    /// The guest wrote out its files just before, so the disk can be read without this memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_synced: bool,
    /// For a build's template, the disk as it was before the start command ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_before_start: Option<Vec<LayerId>>,
    /// The limits that the VM had when it was captured, if they are known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_rate: Option<DiskRate>,
}

/// The most that a guest may read from and write to each drive in a second. Zero means no limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiskRate {
    pub bytes: u64,
    pub requests: u32,
}
