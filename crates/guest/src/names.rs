//! The files by which programs find `localhost`, the hostname and the resolver. A container runtime would mount them;
//! here they are written once, so that users can change them like any other.

use std::{fs, io};

use aenv_guest_protocol::link::GATEWAY;

use crate::os::read_text;

pub(crate) const HOSTNAME: &str = "sandbox";

pub(crate) fn install() -> io::Result<()> {
    fs::create_dir_all("/etc")?;
    let hosts = read_text("/etc/hosts");
    replace("/etc/hosts", &with_own_names(&hosts))?;
    replace("/etc/hostname", &format!("{HOSTNAME}\n"))?;
    replace("/etc/resolv.conf", &format!("nameserver {}\n", GATEWAY.address))
}

/// Deletes the file first, because the image's may be a link to the file of a service that is not running.
fn replace(path: &str, text: &str) -> io::Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, text)
}

fn with_own_names(hosts: &str) -> String {
    let names =
        || hosts.lines().flat_map(|line| line.split('#').next().unwrap_or(line).split_whitespace().skip(1));
    let lacks = |name: &&str| !names().any(|word| word == *name);
    let missing = ["localhost", HOSTNAME].into_iter().filter(lacks).map(|name| format!("127.0.0.1 {name}\n"));
    missing.chain([hosts.to_owned()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_own_names_stay() {
        let hosts = "127.0.0.1\tlocalhost\r\n192.0.2.1 mirror # sandbox";
        assert_eq!(with_own_names(hosts), format!("127.0.0.1 sandbox\n{hosts}"));
    }
}
