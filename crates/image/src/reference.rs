//! Names of images in registries, read as Docker reads them.

use std::str::FromStr;

use crate::{Digest, Error, Result};

pub(crate) const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    /// The host, with its port if it has one.
    pub registry: String,
    pub(crate) repository: String,
    pub(crate) tag: String,
    /// If there is a digest, the tag is ignored.
    pub(crate) digest: Option<Digest>,
}

/// Whether an image's name starts with a registry's host.
pub fn has_host(name: &str) -> bool {
    name.split_once('/').is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost")
}

/// Reads a registry's name as `docker login` takes it, and returns it as a [`Reference`] has it.
pub fn parse_registry(text: &str) -> Result<String> {
    let host = host_of(text.trim());
    let reference = format!("{host}/app").parse::<Reference>().ok().filter(|_| has_host(&format!("{host}/")));
    reference.map(|reference| reference.registry).ok_or_else(|| {
        Error::Invalid(
            "that is no registry's name: write one like docker.io or registry.example.com:5000".into(),
        )
    })
}

pub(crate) fn host_of(url: &str) -> &str {
    url.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or(url)
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let whole = text.trim();
        let whole = whole.strip_prefix("docker://").unwrap_or(whole);
        let (name, digest) =
            whole.split_once('@').map_or((whole, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let name = name.to_ascii_lowercase();
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io" | "registry-1.docker.io", path)) => (DOCKER_HUB, path),
            Some((host, path)) if has_host(&name) => (host, path),
            _ => (DOCKER_HUB, name.as_str()),
        };
        let is_word = |word: &str, others: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || "_[".contains(first))
                && word.chars().all(|each| each.is_ascii_alphanumeric() || others.contains(each))
        };
        if !(is_word(registry, ".-:[]")
            && !registry.ends_with(':')
            && is_word(tag, "._-")
            && path.split('/').all(|part| is_word(part, "._-")))
        {
            return Err(Error::Invalid(format!(
                "{text:?} is not an image reference: write [HOST/]NAME[:TAG][@DIGEST], such as ubuntu:22.04"
            )));
        }
        let is_official = registry == DOCKER_HUB && !path.contains('/');
        Ok(Self {
            registry: registry.into(),
            repository: if is_official { format!("library/{path}") } else { path.into() },
            tag: tag.into(),
            digest: digest.map(|digest| digest.to_owned().try_into()).transpose()?,
        })
    }
}

impl Reference {
    /// The name as Docker shows it: with its tag or digest, and without what Docker Hub implies.
    pub fn familiar(&self) -> String {
        let full = self.to_string();
        let Some(on_hub) = full.strip_prefix("docker.io/") else { return full };
        on_hub.strip_prefix("library/").filter(|name| !name.contains('/')).unwrap_or(on_hub).into()
    }

    pub fn has_digest(&self) -> bool {
        self.digest.is_some()
    }

    /// The full name, without its tag or digest.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.registry, self.repository)
    }
}

impl std::fmt::Display for Reference {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.digest {
            Some(digest) => write!(formatter, "{}/{}@{digest}", self.registry, self.repository),
            None => write!(formatter, "{}/{}:{}", self.registry, self.repository, self.tag),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_forms_expand() {
        let digest = Digest::of(b"");
        for (short, full) in [
            ("ubuntu", "docker.io/library/ubuntu:latest"),
            (" Ubuntu:RC-1\r\n", "docker.io/library/ubuntu:RC-1"),
            ("docker://team/app:1", "docker.io/team/app:1"),
            ("localhost:5000/app", "localhost:5000/app:latest"),
            ("[::1]:5000/a/b/c:2", "[::1]:5000/a/b/c:2"),
            (&format!("example.com/app:1@{digest}"), &format!("example.com/app@{digest}")),
        ] {
            assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn nothing_in_a_reference_can_reshape_a_url() {
        for text in [
            "",
            "a b",
            "app:",
            "a/../b",
            "a?b=c",
            "app:1#2",
            "/etc/passwd",
            "oci:/tmp/app",
            "app@md5:1",
            "me@host.com/app",
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
