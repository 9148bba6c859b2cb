//! Reading from one repository of a registry, or from its mirrors.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use aenv_types::Id;
use reqwest::{Response, Url};
use serde::{Deserialize, Serialize};

use super::endpoint::{Credentials, Endpoint, document, is_loopback};
use crate::oci::{self, Documents};
use crate::reference::DOCKER_HUB;
use crate::{Digest, Recipe, Reference, Result};

/// How this host reaches registries.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Registries {
    pub plain_http_hosts: Vec<String>,
    /// Pairs of a registry's name and the URL of a mirror to try first.
    pub mirrors: Vec<(String, String)>,
    /// The directory of saved logins. A registry-backed image is read long after its pull, so its login is kept on this
    /// host. It never goes to the store.
    pub logins: PathBuf,
}

impl Registries {
    /// Mirrors get no credentials.
    pub fn open(&self, reference: Reference, credentials: Option<Credentials>) -> Result<Registry> {
        let mirrors = self.mirrors.iter().filter(|(registry, _)| *registry == reference.registry);
        let mirrors = mirrors.map(|(_, url)| Endpoint::new(url, &reference, "pull", None));
        let mirrors = mirrors.collect::<Result<_>>()?;
        let origin = Endpoint::new(&self.server(&reference), &reference, "pull", credentials)?;
        Ok(Registry { mirrors, origin })
    }

    pub fn save_login(&self, name: &Id, login: &str) -> io::Result<()> {
        if self.saved_login(name) == login.as_bytes() {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.logins)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.logins)?;
        file.write_all(login.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(self.logins.join(name.as_str())).map(drop)?)
    }

    /// Returns no bytes if there is no such login.
    pub(super) fn saved_login(&self, name: &Id) -> Vec<u8> {
        fs::read(self.logins.join(name.as_str())).unwrap_or_default()
    }

    /// The registry's URL. It uses HTTPS, except for loopback and the listed hosts.
    pub(super) fn server(&self, reference: &Reference) -> String {
        let host =
            if reference.registry == DOCKER_HUB { "registry-1.docker.io" } else { &reference.registry };
        let is_listed = self.plain_http_hosts.iter().any(|listed| listed.eq_ignore_ascii_case(host));
        let is_local = Url::parse(&format!("http://{host}")).is_ok_and(|url| is_loopback(&url));
        format!("{}://{host}", if is_listed || is_local { "http" } else { "https" })
    }
}

pub struct Registry {
    mirrors: Vec<Endpoint>,
    origin: Endpoint,
}

impl Registry {
    pub async fn recipe(&self) -> Result<Recipe> {
        let wanted = self.origin.reference.digest.as_ref();
        let name = wanted.map_or(self.origin.reference.tag.clone(), Digest::to_string);
        let bytes = document(self.get(&format!("manifests/{name}"), None).await?).await?;
        wanted.map(|digest| digest.expect(&Digest::of(&bytes), "the manifest")).transpose()?;
        oci::resolve(oci::parse(&bytes, "the manifest")?, self).await
    }

    /// The caller checks the body against the digest.
    pub async fn layer(&self, digest: &Digest) -> Result<Response> {
        self.get(&format!("blobs/{digest}"), None).await
    }

    pub(super) async fn get(&self, path: &str, range: Option<&str>) -> Result<Response> {
        for mirror in &self.mirrors {
            if let Ok(response) = mirror.get(path, range, false).await {
                return Ok(response);
            }
        }
        self.origin.get(path, range, true).await
    }
}

impl Documents for Registry {
    async fn fetch(&self, kind: &str, digest: &Digest) -> Result<Vec<u8>> {
        document(self.get(&format!("{kind}/{digest}"), None).await?).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_listed_hosts_get_plain_http() {
        let registries =
            Registries { plain_http_hosts: vec!["lab.example:5000".into()], ..Registries::default() };
        let is_plain = |reference: &str| registries.server(&reference.parse().unwrap()).starts_with("http:");
        assert_eq!(
            ["localhost/a", "127.0.0.1:5000/a", "[::1]:5000/a", "lab.example:5000/a"].map(is_plain),
            [true; 4]
        );
        assert_eq!(["ubuntu", "lab.example/a", "localhost.example/a"].map(is_plain), [false; 3]);
    }
}
