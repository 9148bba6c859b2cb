//! Finding a Firecracker that is new enough, and downloading its official release.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use aenv_image::Digest;
use aenv_vmm::Firecracker;
use anyhow::{Context, Result, bail, ensure};

use super::Assets;

const VERSION: &str = "v1.16.1";
const SHA256: &str = "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6";

const REMEDY: &str = "run `aenv setup`, or put Firecracker 1.16 or later on PATH";

#[derive(Default)]
pub(super) struct Search {
    pub(super) usable: Option<Firecracker>,
    /// Why each program that was tried before `usable` cannot be used.
    pub(super) rejected: Vec<String>,
}

impl Search {
    /// Tries the program on `PATH`, and then the one that `aenv setup` downloaded.
    pub(super) fn run(assets: &Assets) -> Self {
        let own = Some(assets.own_firecracker()).filter(|path| path.exists());
        let mut search = Self::default();
        search.usable = aenv_host::find_program("firecracker").into_iter().chain(own).find_map(|program| {
            Firecracker::new(program).map_err(|error| search.rejected.push(format!("{error:#}"))).ok()
        });
        search
    }

    /// Whether the host has a Firecracker, but none that will do.
    pub(super) fn found_only_unusable(&self) -> bool {
        self.usable.is_none() && !self.rejected.is_empty()
    }

    pub(super) fn require(self) -> Result<Firecracker> {
        match self.usable {
            Some(firecracker) => Ok(firecracker),
            None if self.rejected.is_empty() => bail!("Firecracker is missing: {REMEDY}"),
            None => bail!("{}: {REMEDY}", self.rejected.join("; ")),
        }
    }
}

pub(super) async fn download(assets: &Assets) -> Result<()> {
    eprintln!("Fetching Firecracker {VERSION}");
    let url = format!("https://github.com/firecracker-microvm/firecracker/releases/download/{VERSION}/firecracker-{VERSION}-x86_64.tgz").parse()?;
    let client = aenv_image::http_client(&url).read_timeout(Duration::from_secs(30)).build()?;
    let archive = async { client.get(url).send().await?.error_for_status()?.bytes().await };
    let archive =
        archive.await.context("its download failed; put Firecracker 1.16 or later on PATH, or try again")?;
    extract(&archive, SHA256, &assets.own_firecracker())
}

fn extract(archive: &[u8], sha256: &str, target: &Path) -> Result<()> {
    let actual = Digest::of(archive);
    ensure!(actual.hex() == sha256, "its download has the digest {actual}, not sha256:{sha256}; try again");
    for entry in tar::Archive::new(aenv_image::decompress(archive)?).entries()? {
        let mut entry = entry?;
        if entry.path()?.ends_with(format!("firecracker-{VERSION}-x86_64")) {
            let mut file = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(target))?;
            std::io::copy(&mut entry, &mut file)?;
            file.as_file().set_permissions(PermissionsExt::from_mode(0o755))?;
            file.persist(target)?;
            return Ok(());
        }
    }
    bail!("its release archive lacks the program")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_archive_with_the_right_digest_is_installed() {
        let mut archive = tar::Builder::new(Vec::new());
        for (suffix, content) in [(".debug", b"symbols"), ("", b"program")] {
            let mut header = tar::Header::new_gnu();
            header.set_size(7);
            archive
                .append_data(
                    &mut header,
                    format!("release/firecracker-{VERSION}-x86_64{suffix}"),
                    &content[..],
                )
                .unwrap();
        }
        let (archive, directory) = (archive.into_inner().unwrap(), tempfile::tempdir().unwrap());
        let target = directory.path().join("firecracker");

        assert!(extract(&archive, SHA256, &target).is_err() && !target.exists());
        extract(&archive, Digest::of(&archive).hex(), &target).unwrap();
        assert_eq!(std::fs::read(target).unwrap(), b"program");
    }
}
