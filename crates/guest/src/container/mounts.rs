//! What is mounted over the image for a container: its volumes, and the files that give it its names.
//!
//! They are mounted before it starts, so that copies into and out of a stopped container see them too. A container that is
//! alone has them in the agent's own namespace, and a service in one that has only the service's root.

use std::ffi::CString;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use aenv_guest_protocol::container::{Mount, MountSource, Spec};
use aenv_guest_protocol::link::GATEWAY;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use super::{confinement, networks, volumes};
use crate::error::Context;
use crate::images::Images;
use crate::mount_namespace::{MountNamespace, allow_devices};
use crate::names::{self, USUAL_HOSTS};
use crate::{os, overlay};

/// Nothing under /dev is part of the image.
const NAME_FILES: &str = "/dev/.container";

pub(super) struct Sources {
    pub(super) disk: PathBuf,
    pub(super) images: Arc<Images>,
    /// Where the agent has mounted the layers that a service is to have too.
    pub(super) layers: Vec<PathBuf>,
}

/// Dropping this unmounts them.
pub(super) struct Mounts {
    /// Each run gets a copy of this, which also gets whatever is mounted here later.
    pub(super) of_runs: MountNamespace,
    /// For the agent's own work on the container's files.
    pub(super) files: MountNamespace,
    /// The mount points in the agent's namespace, oldest first.
    points: Vec<PathBuf>,
}

impl Mounts {
    /// Without the container's `addresses`, it gets no files of names.
    pub(super) fn make(spec: &Spec, sources: &Sources, addresses: Option<&[Ipv4Addr]>) -> io::Result<Self> {
        let Sources { disk, images, layers } = sources;
        let mut mounts = Self { of_runs: Default::default(), files: Default::default(), points: Vec::new() };
        match &spec.service {
            None => volumes::forget_other_containers(disk, &spec.key),
            Some(service) => {
                let directory = volumes::container_directory(disk, &spec.key);
                let (root, is_new) = images.writable(&spec.key, &service.image, &directory)?;
                let devices = confinement::devices(service.is_privileged);
                mounts.of_runs = MountNamespace::with_root(&overlay::clone(root)?)?;
                mounts.of_runs.enter(|| {
                    confinement::mount_devices(&devices).context("make /dev")?;
                    if is_new { names::install(true) } else { Ok(()) }
                })?;
            }
        }
        let open =
            |mount| open(mount, sources).context(format!("mount {}", mount.target)).map(|tree| (mount, tree));
        let mut wanted = spec.mounts.iter().map(open).collect::<io::Result<Vec<_>>>()?;
        wanted.sort_by_key(|(mount, _)| Path::new(&mount.target).components().count());

        // As in Docker, volumes are filled only the first time, so one that the container has emptied stays empty.
        let seeded = volumes::container_directory(disk, &spec.key).join("seeded");
        let has_seeds = |mount: &Mount| matches!(mount.source, MountSource::Volume { is_seeded: true, .. });
        let may_seed = spec.mounts.iter().any(has_seeds) && !seeded.exists();
        let mut elsewhere = Vec::new();
        let points = if spec.service.is_some() { &mut elsewhere } else { &mut mounts.points };
        mounts.of_runs.enter(|| {
            fs::create_dir_all(NAME_FILES)?;
            for (name, text) in addresses.into_iter().flat_map(|addresses| name_files(spec, addresses)) {
                let (source, target) = (Path::new(NAME_FILES).join(name), Path::new("/etc").join(name));
                fs::write(&source, text)?;
                overlay::attach(&overlay::clone(source)?, &target)?;
                points.push(target);
            }
            for (mount, tree) in wanted {
                if let Some(tree) = tree.as_ref().filter(|_| may_seed && has_seeds(mount)) {
                    volumes::seed(tree, mount.target.as_ref()).context(format!("fill {}", mount.target))?;
                }
                add(mount, tree, points).context(format!("mount {}", mount.target))?;
            }
            fs::create_dir_all(Path::new("/").join(&spec.program.working_dir))
                .context("make the working directory")?;
            io::Result::Ok(mount::mount_change(
                "/",
                MountPropagationFlags::SHARED | MountPropagationFlags::REC,
            )?)
        })?;
        if may_seed {
            fs::create_dir_all(seeded)?;
        }
        if spec.service.is_some() {
            mounts.files = mounts.of_runs.without_devices()?;
            layers.iter().try_for_each(|place| show_in(&mounts.of_runs, place))?;
        }
        Ok(mounts)
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        for target in self.points.iter().rev() {
            let _ = mount::unmount(target, UnmountFlags::DETACH);
        }
    }
}

/// Gives `namespace` the mount that the agent has at `place`.
pub(super) fn show_in(namespace: &MountNamespace, place: &Path) -> io::Result<()> {
    let tree = overlay::clone(place)?;
    allow_devices(&tree, false)?;
    namespace.enter(|| overlay::attach(&tree, place))
}

/// A tmpfs has no source to open.
fn open(mount: &Mount, Sources { disk, images, .. }: &Sources) -> io::Result<Option<OwnedFd>> {
    let path = match &mount.source {
        MountSource::Volume { volume, .. } => {
            let directory = volumes::directory(disk, volume);
            fs::create_dir_all(&directory).map(|()| directory)?
        }
        MountSource::Bind(volume) => volumes::directory(disk, volume),
        MountSource::Image { image, path } => {
            // A service that has mounted a directory above this one may have put a link on the way.
            let root =
                fs::File::open(images.writable(image, image, &volumes::image_directory(disk, image))?.0)?;
            let flags =
                (rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC, rustix::fs::ResolveFlags::IN_ROOT);
            let source =
                rustix::fs::openat2(root, path.as_str(), flags.0, rustix::fs::Mode::empty(), flags.1)?;
            return overlay::clone(os::path_of(&source)).map(Some);
        }
        MountSource::Tmpfs(_) => return Ok(None),
    };
    overlay::clone(path).map(Some)
}

fn add(
    Mount { target, source, is_read_only }: &Mount,
    tree: Option<OwnedFd>,
    points: &mut Vec<PathBuf>,
) -> io::Result<()> {
    let mut flags = MountFlags::empty();
    if let MountSource::Tmpfs(options) = source {
        let data;
        (flags, data) = tmpfs_options(options);
        os::mount("tmpfs", target, "tmpfs", flags, &CString::new(data)?)?;
    } else if let Some(tree) = tree {
        overlay::attach(&tree, target)?;
    }
    points.push(target.into());
    if *is_read_only {
        mount::mount_remount(target.as_str(), flags | MountFlags::BIND | MountFlags::RDONLY, c"")?;
    }
    Ok(())
}

fn name_files(spec: &Spec, addresses: &[Ipv4Addr]) -> [(&'static str, String); 3] {
    let Spec { hostname, domain_name, hosts, dns, .. } = spec;
    let own = match domain_name.as_str() {
        "" => hostname.clone(),
        domain => format!("{hostname}.{domain} {hostname}"),
    };
    let own = addresses.iter().map(|address| (address.to_string(), own.clone()));
    let hosts: String =
        hosts.iter().cloned().chain(own).map(|(address, name)| format!("{address}\t{name}\n")).collect();

    let mut options = dns.options.clone();
    let servers = if networks::has_resolver(spec) {
        options.extend(options.iter().all(|option| !option.starts_with("ndots:")).then(|| "ndots:0".into()));
        vec![networks::RESOLVER.to_string()]
    } else if dns.servers.is_empty() {
        vec![GATEWAY.address.to_string()]
    } else {
        dns.servers.clone()
    };
    let mut resolver: String = servers.iter().map(|server| format!("nameserver {server}\n")).collect();
    for (keyword, words) in [("search", &dns.search), ("options", &options)] {
        if !words.is_empty() {
            resolver += &format!("{keyword} {}\n", words.join(" "));
        }
    }
    [
        ("hostname", format!("{hostname}\n")),
        ("hosts", format!("{USUAL_HOSTS}{hosts}")),
        ("resolv.conf", resolver),
    ]
}

/// Separates the options that are flags from the rest. As in Docker, three flags are set unless an option clears them.
fn tmpfs_options(options: &str) -> (MountFlags, String) {
    let mut flags = MountFlags::NOEXEC | MountFlags::NOSUID | MountFlags::NODEV;
    let mut rest = Vec::new();
    for option in options.split(',') {
        match option {
            "exec" => flags -= MountFlags::NOEXEC,
            "suid" => flags -= MountFlags::NOSUID,
            "dev" => flags -= MountFlags::NODEV,
            "ro" => flags |= MountFlags::RDONLY,
            "noatime" => flags |= MountFlags::NOATIME,
            "" | "rw" | "noexec" | "nosuid" | "nodev" | "relatime" | "private" | "rprivate" => {}
            other => rest.push(other),
        }
    }
    (flags, rest.join(","))
}
