//! What a create request wants mounted.

use std::collections::{BTreeMap, BTreeSet};

use aenv_api_types::docker::{MountPoint, Source, clean_target};
use aenv_control::containers::check_name;
use aenv_guest_protocol::container::{Mount, MountSource, Volume};
use aenv_types::{Id, random_hex};
use serde_json::{Value, json};

use super::config::HostConfig;
use crate::{Error, Result};

const DEFAULT_SHM_SIZE: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct Mounts {
    pub(super) in_guest: Vec<Mount>,
    pub(super) named_volumes: BTreeSet<String>,
    pub(super) has_binds: bool,
    /// As `inspect` shows them.
    pub(super) shown: Vec<Value>,
}

/// `volumes` are the paths that get a volume of their own unless something else is mounted there.
pub(super) fn mounts(
    container: &Id,
    points: Vec<MountPoint>,
    host: &HostConfig,
    volumes: &BTreeSet<String>,
) -> Result<Mounts> {
    let point = |target: &str, source| {
        Result::Ok(MountPoint {
            source,
            target: clean_target(target).map_err(Error::invalid)?,
            is_read_only: false,
        })
    };
    let tmpfs = host.tmpfs.iter().map(|(target, options)| point(target, Source::Tmpfs(options.clone())));
    let mut by_target = BTreeMap::new();
    for point in points.into_iter().map(Ok).chain(tmpfs) {
        let point = point?;
        if let Some(first) = by_target.insert(point.target.clone(), point) {
            return Err(Error::invalid(format!("Duplicate mount point: {}", first.target)));
        }
    }
    let shm_size = if host.shm_size > 0 { host.shm_size } else { DEFAULT_SHM_SIZE };
    let shm = point("/dev/shm", Source::Tmpfs(format!("size={shm_size},mode=1777")));
    let volumes =
        volumes.iter().map(|path| point(&format!("/{path}"), Source::Volume { name: None, is_seeded: true }));
    for point in volumes.chain([shm]) {
        let point = point?;
        by_target.entry(point.target.clone()).or_insert(point);
    }
    let mut mounts = Mounts::default();
    by_target.into_values().try_for_each(|point| mounts.add(container, point)).map(|()| mounts)
}

impl Mounts {
    fn add(&mut self, container: &Id, MountPoint { source, target, is_read_only }: MountPoint) -> Result<()> {
        let mut show = |mut view: Value| {
            view["Destination"] = target.clone().into();
            view["Mode"] = if is_read_only { "ro" } else { "" }.into();
            view["RW"] = (!is_read_only).into();
            self.shown.push(view);
        };
        let source = match source {
            Source::Tmpfs(options) => MountSource::Tmpfs(options),
            Source::Bind { path, volume, .. } => {
                show(json!({"Type": "bind", "Source": path, "Propagation": "rprivate"}));
                self.has_binds = true;
                MountSource::Bind(Volume::shared(volume))
            }
            Source::Image { name, path } => MountSource::Image { image: name, path },
            Source::Volume { name, is_seeded } => {
                if let Some(name) = &name {
                    check_volume_name(name)?;
                    self.named_volumes.insert(name.clone());
                }
                let anonymous =
                    || Volume { key: container.to_string(), name: format!("{ANONYMOUS}{}", random_hex(27)) };
                let volume = name.map_or_else(anonymous, Volume::shared);
                show(
                    json!({"Type": "volume", "Name": volume.name, "Source": "", "Driver": "local", "Propagation": ""}),
                );
                MountSource::Volume { volume, is_seeded }
            }
        };
        self.in_guest.push(Mount { target, source, is_read_only });
        Ok(())
    }
}

/// Starts the name of a volume that was given none.
const ANONYMOUS: &str = "anonymous-";

/// Compose names a container's anonymous volumes for the one that replaces it, which would get them empty.
fn check_volume_name(name: &str) -> Result<()> {
    if name.starts_with(ANONYMOUS) && name.len() == 64 {
        let remedy = "give the volume a name, or pass --renew-anon-volumes to Compose";
        return Err(Error::invalid(format!(
            "aenv cannot pass the volume {name} on to another container: {remedy}"
        )));
    }
    Ok(check_name("volume", name)?)
}
