//! `aenv template base`: the image that E2B's SDKs ask for by default, made from apt's packages or from any image.

use std::fs::File;
use std::path::Path;

use aenv_api_types::Resources;
use aenv_build_plan::{Action, Plan, Step};
use aenv_guest_protocol::build::DEFAULT_USER;
use aenv_host::apt;
use aenv_image::Digest;
use anyhow::{Context, Result};
use serde_json::json;

use crate::connection::Connection;
use crate::{build, import, progress};

const PACKAGES: &str = "bash,ca-certificates,curl,git,iproute2,less,ncurses-base,ncurses-term,procps,python-is-python3,python3,sudo";

/// Runs inside the new root, into which mmdebstrap has copied this host's name and resolvers.
const CUSTOMIZE: &str = r"set -e
useradd --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
rm -f /etc/hostname /etc/resolv.conf";

pub(super) async fn make(server: &Connection) -> Result<String> {
    // The build takes a minute: find out first whether the server is there.
    server.get(&["aenv", "v1", "info"]).await?;
    let archive = tempfile::NamedTempFile::new()?;
    save(archive.path())?;
    let reference = format!("docker-archive:{}", archive.path().display());
    import::pull(server, &reference, Some("base".into()), Resources::default()).await
}

pub(super) async fn make_of_image(server: &Connection, reference: &str) -> Result<String> {
    let add_user = |plan: &mut Plan| {
        plan.stages[0].steps.push(Step {
            place: "the account".into(),
            title: format!("add the account {DEFAULT_USER}"),
            action: Action::AddUser { name: DEFAULT_USER.into() },
            force: false,
        });
        plan.defaults.env.entry("LANG".into()).or_insert_with(|| "C.UTF-8".into());
        // Commands start at home, where they may write.
        plan.defaults.working_dir = None;
        plan.defaults.user = Some(DEFAULT_USER.into());
    };
    build::on_image(server, reference, "base".into(), Resources::default(), add_user).await
}

/// Writes the image in the form of `docker save`.
pub(super) fn save(target: &Path) -> Result<()> {
    let cannot_write = || format!("cannot write {}", target.display());
    let output = tempfile::NamedTempFile::new_in(std::path::absolute(target)?.parent().unwrap_or(target))
        .with_context(cannot_write)?;
    let layer = tempfile::NamedTempFile::with_suffix(".tar")?;
    bootstrap(layer.path())?;

    let config = json!({
        "os": "linux",
        "architecture": "amd64",
        "config": {"User": "user", "Env": ["LANG=C.UTF-8"]},
        "rootfs": {"type": "layers", "diff_ids": [Digest::of_stream(File::open(&layer)?)?]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": ["base:latest"], "Layers": ["layer.tar"]}]);
    let mut archive = tar::Builder::new(output);
    for (name, document) in [("manifest.json", manifest.to_string()), ("config.json", config.to_string())] {
        let mut header = tar::Header::new_ustar();
        header.set_size(document.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, document.as_bytes())?;
    }
    archive.append_path_with_name(&layer, "layer.tar")?;
    archive.into_inner()?.persist(target).with_context(cannot_write)?;
    Ok(())
}

fn bootstrap(tar: &Path) -> Result<()> {
    apt::require(&[("mmdebstrap", "mmdebstrap")])?;
    apt::update()?;
    let (release, sources) = apt::distribution_sources()?;
    let _spinner = progress::spinner(&format!("Building the base image from {release}'s packages"));
    let mut mmdebstrap = aenv_host::tool("mmdebstrap");
    mmdebstrap
        .args(["--variant=minbase", "--include", PACKAGES, "--keyring=/usr/share/keyrings"])
        .args(["doc", "man", "locale"].map(|name| format!("--dpkgopt=path-exclude=/usr/share/{name}/*")))
        .arg("--dpkgopt=path-include=/usr/share/doc/*/copyright")
        .args(["--customize-hook", r#"chroot "$1" sh -c "$CUSTOMIZE""#])
        .env("CUSTOMIZE", CUSTOMIZE);
    aenv_host::run(mmdebstrap.arg(release).arg(tar).args(sources))?;
    Ok(())
}
