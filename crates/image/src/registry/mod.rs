//! A client for one repository of an OCI registry, and its mirrors.

mod endpoint;
mod logins;
mod push;
mod ranges;

use std::path::PathBuf;

use reqwest::header::{ACCEPT, RANGE};
use reqwest::{Response, Url};
use serde::{Deserialize, Serialize};

pub use self::endpoint::{Credentials, http_client};
use self::endpoint::{Endpoint, document, is_loopback};
pub use self::push::Export;
pub use self::ranges::ForeignBlobs;
use crate::oci::{self, Documents};
use crate::reference::DOCKER_HUB;
use crate::{Digest, Recipe, Reference, Result};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

/// How this host reaches registries.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Registries {
    pub plain_http_hosts: Vec<String>,
    /// Each a registry's name, and the URL of a server to ask before it.
    pub mirrors: Vec<(String, String)>,
    /// Holds the logins for images that stay in their registries.
    pub logins: PathBuf,
}

impl Registries {
    /// Mirrors get no credentials.
    pub fn open(&self, reference: Reference, credentials: Option<Credentials>) -> Result<Registry> {
        let mirrors = self.mirrors.iter().filter(|(registry, _)| *registry == reference.registry);
        Ok(Registry {
            mirrors: mirrors
                .map(|(_, url)| Endpoint::new(url, &reference, "pull", None))
                .collect::<Result<_>>()?,
            origin: Endpoint::new(&self.server(&reference), &reference, "pull", credentials)?,
            reference,
        })
    }

    /// HTTPS, except for loopback and the listed hosts.
    fn server(&self, reference: &Reference) -> String {
        let host =
            if reference.registry == DOCKER_HUB { "registry-1.docker.io" } else { &reference.registry };
        let is_listed = self.plain_http_hosts.iter().any(|listed| listed.eq_ignore_ascii_case(host));
        let plain = format!("http://{host}");
        if is_listed || Url::parse(&plain).is_ok_and(|url| is_loopback(&url)) {
            plain
        } else {
            format!("https://{host}")
        }
    }
}

pub struct Registry {
    mirrors: Vec<Endpoint>,
    origin: Endpoint,
    reference: Reference,
}

impl Registry {
    pub async fn recipe(&self) -> Result<Recipe> {
        let wanted = self.reference.digest.as_ref();
        let name = wanted.map_or(self.reference.tag.clone(), Digest::to_string);
        let bytes = document(self.get(&format!("manifests/{name}"), None).await?).await?;
        wanted.map(|digest| digest.expect(&Digest::of(&bytes), "the manifest")).transpose()?;
        oci::resolve(oci::parse(&bytes, "the manifest")?, self).await
    }

    /// The caller checks the body against the digest.
    pub async fn layer(&self, digest: &Digest) -> Result<Response> {
        self.get(&format!("blobs/{digest}"), None).await
    }

    async fn get(&self, path: &str, range: Option<&str>) -> Result<Response> {
        for mirror in &self.mirrors {
            if let Ok(response) = mirror.get(path, range, false).await {
                return Ok(response);
            }
        }
        self.origin.get(path, range, true).await
    }
}

impl Endpoint {
    async fn get(&self, path: &str, range: Option<&str>, may_retry: bool) -> Result<Response> {
        let request = || {
            let request = self.client.get(format!("{}{path}", self.base)).header(ACCEPT, MANIFEST_TYPES);
            Ok(range.into_iter().fold(request, |request, range| request.header(RANGE, range)))
        };
        self.call(may_retry, request).await
    }
}

impl Documents for Registry {
    async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        document(self.get(&format!("manifests/{digest}"), None).await?).await
    }

    async fn blob(&self, digest: &Digest) -> Result<Vec<u8>> {
        document(self.layer(digest).await?).await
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
