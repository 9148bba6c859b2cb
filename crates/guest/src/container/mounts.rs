//! What is mounted over the image for a container: its volumes, and the files that give it its names.
//!
//! They are mounted in the agent's own namespace, so that copies into and out of a stopped container see them too.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use aenv_guest_protocol::container::{Mount, MountSource, Spec, Volume};
use aenv_guest_protocol::link::{GATEWAY, GUEST};
use rustix::mount::{self, MountFlags, UnmountFlags};

use super::volumes;
use crate::error::Context;
use crate::names::USUAL_HOSTS;
use crate::os;

/// Nothing under /dev is part of the image.
const NAME_FILES: &str = "/dev/.container";

/// The mount points, oldest first. Dropping this unmounts them.
#[derive(Default)]
pub(super) struct Mounts(Vec<PathBuf>);

impl Mounts {
    pub(super) fn make(spec: &Spec, disk: &Path) -> io::Result<Self> {
        volumes::forget_other_containers(disk, &spec.key);
        let mut mounts = Self::default();
        fs::create_dir_all(NAME_FILES)?;
        for (name, text) in name_files(spec) {
            let source = Path::new(NAME_FILES).join(name);
            fs::write(&source, text)?;
            mounts.bind(&source, &Path::new("/etc").join(name))?;
        }
        let mut wanted = Vec::from_iter(&spec.mounts);
        wanted.sort_by_key(|mount| Path::new(&mount.target).components().count());
        for mount in wanted {
            mounts.add(mount, &spec.key, disk).context(format!("mount {}", mount.target))?;
        }
        fs::create_dir_all(Path::new("/").join(&spec.program.working_dir))
            .context("make the working directory")?;
        Ok(mounts)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(
        &mut self,
        Mount { target, source, is_read_only }: &Mount,
        key: &str,
        disk: &Path,
    ) -> io::Result<()> {
        let directory =
            |name: &String| volumes::directory(disk, &Volume { key: key.into(), name: name.clone() });
        let mut flags = MountFlags::empty();
        match source {
            MountSource::Volume { name, is_seeded } => {
                volumes::create(&directory(name), is_seeded.then_some(target.as_ref()))?;
                self.bind(&directory(name), target.as_ref())?;
            }
            MountSource::Bind(name) => self.bind(&directory(name), target.as_ref())?,
            MountSource::Tmpfs(options) => {
                let data;
                (flags, data) = tmpfs_options(options);
                os::mount("tmpfs", target, "tmpfs", flags, &CString::new(data)?)?;
                self.0.push(target.into());
            }
        }
        if *is_read_only {
            mount::mount_remount(target.as_str(), flags | MountFlags::BIND | MountFlags::RDONLY, c"")?;
        }
        Ok(())
    }

    fn bind(&mut self, source: &Path, target: &Path) -> io::Result<()> {
        if source.is_dir() {
            fs::create_dir_all(target)?;
        } else if !target.exists() {
            target.parent().into_iter().try_for_each(fs::create_dir_all)?;
            File::create(target)?;
        }
        mount::mount_bind(source, target)?;
        self.0.push(target.into());
        Ok(())
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        for target in self.0.iter().rev() {
            let _ = mount::unmount(target, UnmountFlags::DETACH);
        }
    }
}

fn name_files(
    Spec { hostname, domain_name, hosts, dns, has_network, .. }: &Spec,
) -> [(&'static str, String); 3] {
    let own = match domain_name.as_str() {
        "" => hostname.clone(),
        domain => format!("{hostname}.{domain} {hostname}"),
    };
    let own = has_network.then(|| (GUEST.address.to_string(), own));
    let hosts: String =
        hosts.iter().chain(&own).map(|(address, name)| format!("{address}\t{name}\n")).collect();

    let gateway = [GATEWAY.address.to_string()];
    let servers = if dns.servers.is_empty() { &gateway[..] } else { &dns.servers };
    let mut resolver: String = servers.iter().map(|server| format!("nameserver {server}\n")).collect();
    for (keyword, words) in [("search", &dns.search), ("options", &dns.options)] {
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
