//! The files that a container runtime adds to an image, such as those by which programs find `localhost` and the
//! resolver. A runtime would mount some of them; here they are written, so that users can change them like any other.

use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;
use std::{fs, io};

use aenv_guest_protocol::link::{GATEWAY, GUEST};

use crate::boot::KERNEL_MOUNTS;
use crate::os::read_text;

pub(crate) const HOSTNAME: &str = "sandbox";
/// Programs look for this to learn that they run in a container, with no init system and no display.
const MARK: &str = "/.dockerenv";
const MOUNT_TABLE: &str = "/etc/mtab";
const MOUNTS: &str = "/proc/mounts";
pub(crate) const USUAL_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    ff00::0\tip6-mcastprefix\nff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n";

/// `is_new` says that no sandbox has used this disk before. Any other keeps what its users have changed.
pub(crate) fn install(is_new: bool) -> io::Result<()> {
    fs::create_dir_all("/etc")?;
    let hosts = read_text("/etc/hosts");
    // A disk of release 0.1.0 lacks the names of IPv6.
    if is_new || !hosts.contains("ip6-loopback") {
        replace("/etc/hosts", &with_own_names(&hosts))?;
    }
    if is_new {
        replace("/etc/hostname", &format!("{HOSTNAME}\n"))?;
        replace("/etc/resolv.conf", &format!("nameserver {}\n", GATEWAY.address))?;
    }
    if fs::symlink_metadata(MOUNT_TABLE).is_err() {
        symlink(MOUNTS, MOUNT_TABLE)?;
    }
    if fs::symlink_metadata(MARK).is_err() {
        fs::File::options().write(true).create_new(true).mode(0o755).open(MARK)?;
    }
    Ok(())
}

/// Takes what a build's VM has added out of the files at `root`, which come from that build.
pub(crate) fn uninstall(root: &Path) {
    let place = |path: &str| root.join(path.trim_start_matches('/'));
    let has_own_hosts = read_text(place("/etc/hosts")) == with_own_names("");
    let files = [MARK, "/etc/hostname", "/etc/resolv.conf", MOUNT_TABLE]
        .into_iter()
        .chain(has_own_hosts.then_some("/etc/hosts"));
    // Through a link, these would be other files.
    for file in files.filter(|_| !place("/etc").is_symlink()) {
        let _ = fs::remove_file(place(file));
    }
    // A directory that has files of the build's stays.
    for directory in KERNEL_MOUNTS.into_iter().chain(["/etc"]) {
        let _ = fs::remove_dir(place(directory));
    }
}

/// Whether every container runtime makes its own `path`, which therefore belongs in no image.
pub(crate) fn is_runtimes(path: &Path) -> bool {
    [MARK, "/etc/hostname", "/etc/resolv.conf"].map(Path::new).contains(&path)
        || (path == Path::new(MOUNT_TABLE)
            && path.read_link().is_ok_and(|target| target == Path::new(MOUNTS)))
}

/// Deletes the file first, because the image's may be a link to the file of a service that is not running.
fn replace(path: &str, text: &str) -> io::Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, text)
}

/// Docker's lines, followed by those of `hosts` that add a name.
fn with_own_names(hosts: &str) -> String {
    fn names(line: &str) -> impl Iterator<Item = &str> {
        line.split('#').next().unwrap_or(line).split_whitespace().skip(1)
    }
    let own = format!("{USUAL_HOSTS}{}\t{HOSTNAME}\n", GUEST.address);
    let adds_name = |line: &&str| names(line).any(|name| !own.lines().flat_map(names).any(|own| own == name));
    own.lines().chain(hosts.lines().filter(adds_name)).flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_own_names_stay_and_nothing_is_there_twice() {
        let completed = with_own_names("127.0.0.1\tlocalhost sandbox\r\n192.0.2.1 mirror # ours");
        assert_eq!(completed, with_own_names("") + "192.0.2.1 mirror # ours\n");
        assert_eq!(with_own_names(&completed), completed);
    }
}
