//! The host's package manager, on Debian and Ubuntu alike.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::tools::{find_program, run, tool};

/// Installs the package of each `(program, package)` whose program is missing.
pub fn require(tools: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> =
        tools.iter().filter(|(program, _)| find_program(program).is_none()).map(|tool| tool.1).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    let can_install = rustix::process::geteuid().is_root() && find_program("apt-get").is_some();
    ensure!(
        can_install,
        "these packages are missing: {list}; install them, or run as root on Debian or Ubuntu"
    );
    eprintln!("Installing {list}");
    update()?;
    let install = ["install", "-y", "--no-install-recommends"];
    run(tool("apt-get").args(install).args(missing).env("DEBIAN_FRONTEND", "noninteractive"))?;
    Ok(())
}

/// Refreshes the package lists. A failed refresh is ignored, because the old lists may be good enough.
pub fn update() -> Result<()> {
    find_program("apt-get").context(
        "this host has no apt: use Debian or Ubuntu, `aenv setup --kernel FILE` or `aenv template base --from IMAGE`",
    )?;
    let _ = run(tool("apt-get").arg("update"));
    Ok(())
}

/// The value of `field` in the record of the version that apt would install.
pub fn field(package: &str, field: &str) -> Option<String> {
    let record = run(tool("apt-cache").args(["show", "--no-all-versions", package])).ok()?;
    String::from_utf8_lossy(&record)
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(": ")?.to_owned()))
}

/// Unpacks `packages` into `directory`, without installing them.
pub fn unpack(packages: &[String], directory: &Path) -> Result<()> {
    let downloads = tempfile::tempdir_in(directory)?;
    run(tool("apt-get").arg("download").args(packages).current_dir(&downloads))?;
    for archive in std::fs::read_dir(&downloads)? {
        run(tool("dpkg-deb").arg("--extract").arg(archive?.path()).arg(directory))?;
    }
    Ok(())
}

/// Returns the release's codename, and the distribution's own sources as lines of a `sources.list`.
pub fn distribution_sources() -> Result<(String, Vec<String>)> {
    let release = std::fs::read_to_string("/etc/os-release")?;
    let codename = ["UBUNTU_CODENAME=", "VERSION_CODENAME="]
        .iter()
        .find_map(|key| release.lines().find_map(|line| line.strip_prefix(key)));
    let codename = codename.context("/etc/os-release names no release")?.trim_matches('"').to_owned();

    let format = "$(ORIGIN) deb $(REPO_URI) $(RELEASE) $(COMPONENT)";
    let query = ["indextargets", "--format", format, "Created-By: Packages"];
    let targets = String::from_utf8(run(tool("apt-get").args(query))?)?;
    let sources = sources_for_guests(&targets, |list| std::fs::read_to_string(list).ok());
    ensure!(!sources.is_empty(), "apt has no Debian or Ubuntu sources: check `apt-get update`");
    Ok((codename, sources))
}

/// Each line of `targets` is an origin and a source with one component. `read` gives the content of a file.
fn sources_for_guests(targets: &str, read: impl Fn(&str) -> Option<String>) -> Vec<String> {
    let mut components = BTreeMap::<_, BTreeSet<_>>::new();
    for line in targets.lines() {
        let [origin @ ("Debian" | "Ubuntu"), "deb", url, release, component] =
            Vec::from_iter(line.split(' '))[..]
        else {
            continue;
        };
        // Cloud images name a file that lists their mirrors, and a guest lacks that file.
        let list = url.strip_prefix("mirror+file:").and_then(|list| read(list.trim_end_matches('/')));
        let mut mirrors =
            list.iter().flat_map(|list| list.lines()).flat_map(|line| line.split_whitespace().next());
        let url = mirrors.find(|mirror| mirror.starts_with("http")).unwrap_or(url);
        let own = components.entry(format!("deb {url} {release}")).or_default();
        own.insert(component);
        // Ubuntu's own image has this, and much of Python is in it.
        own.extend((origin == "Ubuntu").then_some("universe"));
    }
    components
        .into_iter()
        .map(|(source, all)| format!("{source} {}", Vec::from_iter(all).join(" ")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_gets_every_component_and_no_file_of_the_hosts() {
        let targets = "Debian deb mirror+file:/etc/apt/mirrors/debian.list/ bookworm main\n\
            Debian deb mirror+file:/etc/apt/mirrors/debian.list/ bookworm contrib\n\
            Docker deb https://other.test/ bookworm stable\n\
            Ubuntu deb http://ubuntu.test/ noble main";
        let read = |path: &str| {
            (path == "/etc/apt/mirrors/debian.list")
                .then(|| "# why\r\nhttps://debian.test\tpriority:1\r\n".into())
        };
        assert_eq!(
            sources_for_guests(targets, read),
            ["deb http://ubuntu.test/ noble main universe", "deb https://debian.test bookworm contrib main"]
        );
    }
}
