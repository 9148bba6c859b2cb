//! The parts of Docker's API that both the server and the relay read, and what those two add to it.
//!
//! The relay reads a create request for itself, so that it copies only the files that its own client has named.

pub mod values;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use aenv_types::Id;
use serde::{Deserialize, Serialize};

/// The server has Docker's routes under this.
pub const PREFIX: &str = "/docker";
/// The relay sends this with a create, and with the start of a container whose bind mounts and ports it looks after.
/// It holds the open ports, as a JSON list of [`PublishedPort`].
///
/// On an attach or an exec it asks for frames in both directions, with a last one that marks the end. Load balancers take a
/// connection that is half closed for one that has ended, and a broken one may look like one that was closed.
pub const RELAY_HEADER: &str = "aenv-relay";
/// The relay moves the body of an exec's start to this parameter, because load balancers upgrade no request that has a body.
pub const EXEC_OPTIONS: &str = "options";
/// The list of a bind mount's files comes with this text, which each rollback of the sandbox changes.
pub const ROLLBACKS_HEADER: &str = "aenv-rollbacks";
/// The reply to a create names the container's sandbox in this.
pub const SANDBOX_HEADER: &str = "aenv-sandbox";
/// Starts the name of an image that was built or loaded without one. Docker's clients never see such a name.
pub const UNTAGGED_PREFIX: &str = "docker-untagged/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishedPort {
    pub port: u16,
    pub host: SocketAddr,
}

/// The fields of `HostConfig` that reach the client's machine. Errors are messages for the user.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct HostLinks {
    binds: Option<Vec<String>>,
    mounts: Option<Vec<MountSpec>>,
    port_bindings: Option<BTreeMap<String, Option<Vec<PortBinding>>>>,
    publish_all_ports: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct MountSpec {
    #[serde(rename = "Type")]
    kind: Option<String>,
    source: Option<String>,
    target: Option<String>,
    read_only: Option<bool>,
    bind_options: Option<MountOptions>,
    volume_options: Option<MountOptions>,
    tmpfs_options: Option<MountOptions>,
    image_options: Option<MountOptions>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct MountOptions {
    create_mountpoint: Option<bool>,
    no_copy: Option<bool>,
    subpath: Option<String>,
    driver_config: Option<Driver>,
    size_bytes: Option<u64>,
    mode: Option<u32>,
    options: Option<Vec<Vec<String>>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Driver {
    name: Option<String>,
    options: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct PortBinding {
    host_ip: Option<String>,
    host_port: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct MountPoint {
    pub source: Source,
    pub target: String,
    pub is_read_only: bool,
}

#[derive(Debug, PartialEq)]
pub enum Source {
    /// The guest has its copy in `volume`, which all mounts of this path in the sandbox share.
    /// If the path `is_made`, a missing one becomes a directory.
    Bind { path: String, volume: String, is_made: bool },
    /// One with no name is the container's alone.
    Volume { name: Option<String>, is_seeded: bool },
    /// A path in an image.
    Image { name: String, path: String },
    /// The options are those of `mount -o`.
    Tmpfs(String),
}

/// A port of the container, and where the client wants it. Port zero is any that is free.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortRequest {
    pub port: u16,
    pub address: IpAddr,
    pub host_ports: RangeInclusive<u16>,
}

const MAX_MOUNTS: usize = 256;
const MAX_PORTS: usize = 1024;

impl HostLinks {
    pub fn mount_points(&self) -> Result<Vec<MountPoint>, String> {
        let binds = self.binds.iter().flatten().map(|text| parse_bind(text));
        let mut points: Vec<_> =
            binds.chain(self.mounts.iter().flatten().map(parse_mount)).collect::<Result<_, _>>()?;
        if points.len() > MAX_MOUNTS {
            return Err(format!(
                "the mounts are over the limit of {MAX_MOUNTS}: mount a directory that holds several"
            ));
        }
        for point in &mut points {
            if let Source::Bind { path, volume, .. } = &mut point.source {
                let parts = Vec::from_iter(
                    path.split('/').filter(|part| !matches!(*part, "" | ".")).map(str::as_bytes),
                );
                // No named volume has a plus sign.
                *volume = format!("bind+{}", Id::derived(&parts));
            }
        }
        Ok(points)
    }

    pub fn publishes_all_ports(&self) -> bool {
        self.publish_all_ports == Some(true)
    }

    /// `exposed` are the container's ports, each like `80/tcp`. A port that names no address opens on loopback.
    pub fn ports<'a>(&self, exposed: impl Iterator<Item = &'a String>) -> Result<Vec<PortRequest>, String> {
        let mut requests = Vec::new();
        for (port, bindings) in self.port_bindings.iter().flatten() {
            for binding in bindings.iter().flatten() {
                requests.push(parse_port(port, binding)?);
            }
        }
        if self.publishes_all_ports() {
            let bound: Vec<u16> = requests.iter().take(MAX_PORTS).map(|request| request.port).collect();
            for port in exposed {
                let request = parse_port(port, &PortBinding::default())?;
                requests.extend(Some(request).filter(|request| !bound.contains(&request.port)));
            }
        }
        if requests.len() > MAX_PORTS {
            return Err(format!("the published ports are over the limit of {MAX_PORTS}: publish fewer"));
        }
        Ok(requests)
    }
}

/// Checks that a mount's target is absolute, and takes out what does not change its meaning.
pub fn clean_target(target: &str) -> Result<String, String> {
    let mut parts = Vec::new();
    for part in target.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    match (target.starts_with('/') && !target.contains('\0'), parts.is_empty()) {
        (false, _) => Err(format!("invalid mount path: '{target}' mount path must be absolute")),
        (true, true) => Err("invalid specification: destination can't be '/'".into()),
        (true, false) => Ok(format!("/{}", parts.join("/"))),
    }
}

fn parse_bind(text: &str) -> Result<MountPoint, String> {
    let (source, target, modes) = match text.split(':').collect::<Vec<_>>()[..] {
        [target] => (None, target, ""),
        [source, target] if !source.is_empty() => (Some(source), target, ""),
        [source, target, modes] if !source.is_empty() => (Some(source), target, modes),
        _ => return Err(format!("invalid volume specification: '{text}': write SOURCE:TARGET[:ro]")),
    };
    let modes: Vec<_> = modes.split(',').collect();
    let known =
        ["", "ro", "rw", "nocopy", "z", "Z", "private", "rprivate", "cached", "delegated", "consistent"];
    if let Some(mode) = modes.iter().find(|mode| !known.contains(mode)) {
        return Err(format!("aenv does not support the mode {mode} of the mount '{text}': leave it out"));
    }
    let source = match source {
        Some(path) if path.starts_with('/') => {
            Source::Bind { path: path.into(), volume: String::new(), is_made: true }
        }
        name => Source::Volume { name: name.map(Into::into), is_seeded: !modes.contains(&"nocopy") },
    };
    Ok(MountPoint { source, target: clean_target(target)?, is_read_only: modes.contains(&"ro") })
}

fn parse_mount(mount: &MountSpec) -> Result<MountPoint, String> {
    let name = mount.source.clone().filter(|source| !source.is_empty());
    let options = |given: &Option<MountOptions>| given.clone().unwrap_or_default();
    let unsupported = |what| Err(format!("aenv does not support {what}: leave it out"));
    let source = match mount.kind.as_deref().unwrap_or_default() {
        "bind" => Source::Bind {
            path: name
                .filter(|path| path.starts_with('/'))
                .ok_or("a bind mount's source must be an absolute path")?,
            volume: String::new(),
            is_made: options(&mount.bind_options).create_mountpoint == Some(true),
        },
        "volume" => {
            let MountOptions { no_copy, subpath, driver_config, .. } = options(&mount.volume_options);
            let Driver { name: driver, options } = driver_config.unwrap_or_default();
            if subpath.is_some_and(|path| !path.is_empty()) {
                return unsupported("a volume's Subpath".into());
            }
            if !matches!(driver.as_deref(), None | Some("" | "local"))
                || options.is_some_and(|it| !it.is_empty())
            {
                return unsupported("a volume's DriverConfig".into());
            }
            Source::Volume { name, is_seeded: no_copy != Some(true) }
        }
        "image" => {
            let path = clean_target(&format!(
                "/image/{}",
                options(&mount.image_options).subpath.unwrap_or_default()
            ))?;
            let path =
                path.strip_prefix("/image/").ok_or("an image's Subpath must be a path within it")?.into();
            Source::Image { name: name.ok_or("a mount of an image must name it")?, path }
        }
        "tmpfs" => {
            let MountOptions { size_bytes, mode, options, .. } = options(&mount.tmpfs_options);
            let size = size_bytes.filter(|size| *size > 0).map(|size| format!("size={size}"));
            let mode = mode.filter(|mode| *mode > 0).map(|mode| format!("mode={mode:o}"));
            let others = options.into_iter().flatten().map(|words| words.join("="));
            Source::Tmpfs(size.into_iter().chain(mode).chain(others).collect::<Vec<_>>().join(","))
        }
        other => return unsupported(format!("a mount of the type {other:?}")),
    };
    let target = clean_target(mount.target.as_deref().unwrap_or_default())?;
    Ok(MountPoint { source, target, is_read_only: mount.read_only == Some(true) })
}

fn parse_port(text: &str, PortBinding { host_ip, host_port }: &PortBinding) -> Result<PortRequest, String> {
    let (port, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    if !protocol.eq_ignore_ascii_case("tcp") {
        return Err(format!("aenv cannot publish the port {text}: publish only TCP ports"));
    }
    let number =
        |text: &str| text.parse::<u16>().map_err(|_| format!("invalid port specification: {text:?}"));
    let range = host_port.as_deref().filter(|range| !range.is_empty()).unwrap_or("0");
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let address = match host_ip.as_deref().unwrap_or_default() {
        "" => Ipv4Addr::LOCALHOST.into(),
        address => address.parse().map_err(|_| format!("invalid host IP address: {address:?}"))?,
    };
    Ok(PortRequest { port: number(port)?, address, host_ports: number(first)?..=number(last)? })
}
