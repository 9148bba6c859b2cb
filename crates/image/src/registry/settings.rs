//! How this host reaches registries, and which logins it has for them.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use aenv_types::Id;
use serde::{Deserialize, Serialize};

use super::login::Source;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Registries {
    /// Hosts and ranges that get HTTPS without verification, or else plain HTTP. Loopback always does.
    pub insecure: Vec<String>,
    /// Pairs of a registry's name and the URL of a mirror to try first.
    pub mirrors: Vec<(String, String)>,
    /// Docker's `certs.d`.
    pub certificates: Option<PathBuf>,
    /// The directory of the `config.json` with the server's own logins.
    pub docker_config: Option<PathBuf>,
    /// A registry-backed image is read long after its pull, so the login of that pull is kept in this directory. It
    /// never goes to the store.
    pub logins: PathBuf,
    /// The directory for copies of the logins that projects have set.
    pub project_logins: PathBuf,
    /// The operator's URL for ECR's API, in place of each region's.
    pub ecr_endpoint: Option<String>,
}

impl Registries {
    pub const DOCKERS_CERTIFICATES: &str = "/etc/docker/certs.d";

    pub fn project_login_file(&self, owner: Option<&str>, registry: &str) -> PathBuf {
        self.project_logins.join(Id::derived_for(owner, &[registry.as_bytes()]).as_str())
    }

    pub fn save_login(file: &Path, login: &str) -> io::Result<()> {
        if fs::read(file).is_ok_and(|saved| saved == login.as_bytes()) {
            return Ok(());
        }
        let directory = file.parent().unwrap_or(file);
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let mut new = tempfile::NamedTempFile::new_in(directory)?;
        new.write_all(login.as_bytes())?;
        new.as_file().sync_all()?;
        Ok(new.persist(file).map(drop)?)
    }

    /// The logins to try in turn: `first`, and then the server's.
    pub(super) fn sources(&self, first: impl IntoIterator<Item = Source>) -> Vec<Source> {
        first.into_iter().chain(self.docker_config.clone().map(Source::Docker)).collect()
    }
}
