//! A client for one repository of an OCI registry.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, StatusCode, Url};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::oci::{self, Documents, LARGEST_DOCUMENT};
use crate::reference::DOCKER_HUB;
use crate::{Digest, Error, Recipe, Reference, Result};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

#[derive(Clone)]
enum Authorization {
    Anonymous,
    Basic,
    Bearer(String),
}

pub struct Registry {
    client: Client,
    base: Url,
    reference: Reference,
    credentials: Option<Credentials>,
    authorization: Mutex<Authorization>,
}

/// A client for talking to `url`. Loopback needs neither a proxy nor, over plain HTTP, the host's certificates.
pub fn http_client(url: &Url) -> ClientBuilder {
    // An error means that it is installed already.
    #[allow(deprecated, reason = "the alternative, aws-lc, adds minutes of C to every cold build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = Client::builder().user_agent("aenv").connect_timeout(Duration::from_secs(15));
    match (is_loopback(url), url.scheme()) {
        (true, "http") => client.no_proxy().tls_certs_only([]),
        (true, _) => client.no_proxy(),
        _ => client,
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl Registry {
    /// Speaks HTTPS, except to loopback and to `plain_http_hosts`.
    pub fn new(
        reference: Reference,
        credentials: Option<Credentials>,
        plain_http_hosts: &[String],
    ) -> Result<Self> {
        let host =
            if reference.registry == DOCKER_HUB { "registry-1.docker.io" } else { &reference.registry };
        let url = |scheme| {
            Url::parse(&format!("{scheme}://{host}/v2/{}/", reference.repository))
                .map_err(|error| Error::Invalid(format!("{host:?} is not a registry's address: {error}")))
        };
        let is_listed = plain_http_hosts.iter().any(|listed| listed.eq_ignore_ascii_case(host));
        let base = url(if is_listed || is_loopback(&url("http")?) { "http" } else { "https" })?;
        let client = http_client(&base)
            .read_timeout(Duration::from_secs(60))
            .build()
            .map_err(|error| unreachable(&error))?;
        Ok(Self { client, base, reference, credentials, authorization: Mutex::new(Authorization::Anonymous) })
    }

    pub async fn recipe(&self) -> Result<Recipe> {
        let wanted = self.reference.digest.as_ref();
        let name = wanted.map_or(self.reference.tag.clone(), Digest::to_string);
        let bytes = document(self.get(&format!("manifests/{name}")).await?).await?;
        wanted.map(|digest| digest.expect(&Digest::of(&bytes), "the manifest")).transpose()?;
        oci::resolve(oci::parse(&bytes, "the manifest")?, self).await
    }

    /// The caller checks the body against the digest.
    pub async fn layer(&self, digest: &Digest) -> Result<Response> {
        self.get(&format!("blobs/{digest}")).await
    }

    async fn get(&self, path: &str) -> Result<Response> {
        let mut response = self.send(path).await?;
        // Tokens expire within minutes, so any request may meet this, not only the first.
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = response.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
            let answer = self.answer(challenge.unwrap_or_default()).await?;
            *self.authorization.lock().await = answer;
            response = self.send(path).await?;
        }
        self.check(response)
    }

    async fn send(&self, path: &str) -> Result<Response> {
        let request = self.client.get(format!("{}{path}", self.base)).header(ACCEPT, MANIFEST_TYPES);
        let authorization = self.authorization.lock().await.clone();
        let request = match authorization {
            Authorization::Anonymous => request,
            Authorization::Basic => self.with_credentials(request),
            Authorization::Bearer(token) => request.bearer_auth(token),
        };
        request.send().await.map_err(|error| unreachable(&error))
    }

    async fn answer(&self, challenge: &str) -> Result<Authorization> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let Some(mut parameters) = bearer_parameters(challenge) else { return Ok(Authorization::Basic) };
        let realm = parameters.remove("realm").and_then(|realm| Url::parse(&realm).ok());
        let Some(realm) = realm.filter(|realm| realm.scheme() == "https" || self.base.scheme() == "http")
        else {
            return Err(Error::Registry(format!(
                "{} names no secure token service",
                self.reference.registry
            )));
        };
        let scope = format!("repository:{}:pull", self.reference.repository);
        let query: Vec<_> =
            parameters.remove_entry("service").into_iter().chain([("scope".into(), scope)]).collect();
        let response = self.with_credentials(self.client.get(realm).query(&query)).send().await;
        let response = self.check(response.map_err(|error| unreachable(&error))?)?;
        let grant: Grant = oci::parse(&document(response).await?, "the registry's token")?;
        Ok(grant.token.or(grant.access_token).map_or(Authorization::Anonymous, Authorization::Bearer))
    }

    fn with_credentials(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.credentials {
            Some(Credentials { username, password }) => request.basic_auth(username, Some(password)),
            None => request,
        }
    }

    fn check(&self, response: Response) -> Result<Response> {
        let (reference, status) = (&self.reference, response.status());
        match status.as_u16() {
            200..300 => Ok(response),
            404 => Err(Error::NotFound(format!(
                "{reference} was not found in its registry: check the name and tag"
            ))),
            401 | 403 => Err(Error::NotFound(format!(
                "the registry denied access to {reference}: check the name, or run `docker login {}`",
                reference.registry
            ))),
            _ => Err(Error::Registry(format!(
                "the registry answered {status} for {reference}: try again later"
            ))),
        }
    }
}

impl Documents for Registry {
    async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        document(self.get(&format!("manifests/{digest}")).await?).await
    }

    async fn blob(&self, digest: &Digest) -> Result<Vec<u8>> {
        document(self.layer(digest).await?).await
    }
}

async fn document(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| unreachable(&error))? {
        bytes.extend(chunk);
        if bytes.len() as u64 > LARGEST_DOCUMENT {
            return Err(Error::OverLimit("a manifest or configuration is over the limit of 8 MiB".into()));
        }
    }
    Ok(bytes)
}

fn unreachable(error: &reqwest::Error) -> Error {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    Error::Registry(format!(
        "cannot reach the registry: {}; check the address, and list a plain-HTTP one in --insecure-registry",
        causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
    ))
}

/// The parameters of `Bearer realm="…",service="…"`. A quoted value may hold commas.
fn bearer_parameters(challenge: &str) -> Option<HashMap<String, String>> {
    let (_, mut rest) =
        challenge.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    let mut parameters = HashMap::new();
    while let Some((name, after)) = rest.split_once('=') {
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        parameters.insert(name.trim_matches([',', ' ']).to_ascii_lowercase(), value.to_owned());
    }
    Some(parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_parse() {
        let parameters =
            bearer_parameters(r#"bearer scope="a:b:pull,push", Realm="https://t/x?y=z",service=s"#).unwrap();
        assert_eq!([&parameters["realm"], &parameters["service"]], ["https://t/x?y=z", "s"]);
        assert!(bearer_parameters(r#"Basic realm="r""#).is_none());
    }

    #[test]
    fn only_loopback_and_listed_hosts_get_plain_http() {
        let scheme = |reference: &str| {
            let registry =
                Registry::new(reference.parse().unwrap(), None, &["lab.example:5000".into()]).unwrap();
            registry.base.scheme().to_owned()
        };
        assert_eq!(
            ["localhost/a", "127.0.0.1:5000/a", "[::1]:5000/a", "lab.example:5000/a"].map(scheme),
            ["http"; 4]
        );
        assert_eq!(["ubuntu", "lab.example/a", "localhost.example/a"].map(scheme), ["https"; 3]);
    }
}
