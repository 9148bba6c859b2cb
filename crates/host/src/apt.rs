//! The host's package manager, on Debian and Ubuntu alike.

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
    let own = targets
        .lines()
        .filter_map(|line| line.strip_prefix("Debian ").or_else(|| line.strip_prefix("Ubuntu ")));
    let mut sources: Vec<String> =
        own.filter(|line| line.starts_with("deb ") && line.ends_with(" main")).map(Into::into).collect();
    sources.sort();
    sources.dedup();
    ensure!(!sources.is_empty(), "apt has no Debian or Ubuntu sources: check `apt-get update`");
    Ok((codename, sources))
}
