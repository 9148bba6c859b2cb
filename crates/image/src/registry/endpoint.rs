//! Requests to one repository on one server, with authentication and retries.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use reqwest::header::{ACCEPT, RANGE, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, StatusCode, Url};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::oci::{self, MAX_DOCUMENT};
use crate::{Error, Reference, Result};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const RETRIES: u32 = 4;
const MAX_WAIT: Duration = Duration::from_secs(60);
/// Docker's user name for a password that is really a refresh token.
const IDENTITY_TOKEN: &str = "<token>";

#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl Credentials {
    pub fn identity_token(token: String) -> Self {
        Self { username: IDENTITY_TOKEN.into(), password: token }
    }

    pub fn as_saved(&self) -> String {
        serde_json::json!({"version": 1, "username": self.username, "password": self.password}).to_string()
    }
}

#[derive(Clone)]
enum Authorization {
    Anonymous,
    Basic,
    Bearer(String),
}

/// A client for talking to `url`. Loopback needs neither a proxy nor, over plain HTTP, the host's certificates.
pub fn http_client(url: &Url) -> ClientBuilder {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "the alternative, aws-lc, adds minutes of C to every cold build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = Client::builder().user_agent("aenv").connect_timeout(Duration::from_secs(15));
    match (is_loopback(url), url.scheme()) {
        (true, "http") => client.no_proxy().tls_certs_only([]),
        (true, _) => client.no_proxy(),
        _ => client,
    }
}

pub(super) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

pub(super) struct Endpoint {
    pub(super) client: Client,
    /// The repository's URL, ending in a slash.
    pub(super) base: Url,
    pub(super) reference: Reference,
    /// `pull`, or `pull,push`.
    actions: &'static str,
    credentials: Option<Credentials>,
    authorization: Mutex<Authorization>,
}

impl Endpoint {
    pub(super) fn new(
        server: &str,
        reference: &Reference,
        actions: &'static str,
        credentials: Option<Credentials>,
    ) -> Result<Self> {
        let base = Url::parse(&format!("{}/v2/{}/", server.trim_end_matches('/'), reference.repository));
        let base =
            base.map_err(|error| Error::Invalid(format!("{server:?} is not a registry's address: {error}")))?;
        let client = match actions {
            "pull" => http_client(&base).read_timeout(Duration::from_secs(30)),
            // A read timeout would expire while a large blob is being uploaded.
            _ => http_client(&base),
        };
        let client = client.build()?;
        let authorization = Authorization::Anonymous.into();
        Ok(Self { client, base, reference: reference.clone(), actions, credentials, authorization })
    }

    pub(super) async fn get(&self, path: &str, range: Option<&str>, may_retry: bool) -> Result<Response> {
        let request = || {
            let request = self.client.get(format!("{}{path}", self.base)).header(ACCEPT, MANIFEST_TYPES);
            Ok(range.into_iter().fold(request, |request, range| request.header(RANGE, range)))
        };
        self.call(may_retry, request).await
    }

    /// Sends the request that `request` builds. Repeats it after a login, a rate limit or a transient failure.
    pub(super) async fn call(
        &self,
        may_retry: bool,
        request: impl Fn() -> Result<RequestBuilder>,
    ) -> Result<Response> {
        let mut retries = if may_retry { 0 } else { RETRIES };
        loop {
            let mut response = match self.send(request()?).await {
                // The server was reachable, but the exchange broke off.
                Err(error) if !error.is_connect() && retries < RETRIES => {
                    retries += 1;
                    continue;
                }
                outcome => outcome?,
            };
            // Tokens expire within minutes, so any request may be challenged. Credentials never go to another host
            // that a redirect has led to.
            if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == self.base.origin()
            {
                let challenge =
                    response.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
                let answer = self.answer(challenge.unwrap_or_default()).await?;
                *self.authorization.lock().await = answer;
                response = self.send(request()?).await?;
            }
            let asked =
                response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            let wait = asked.map_or(Duration::from_millis(250 << retries), Duration::from_secs);
            let is_transient = matches!(response.status().as_u16(), 429 | 500 | 502..=504);
            if !is_transient || retries == RETRIES || wait > MAX_WAIT {
                return self.check(response);
            }
            tokio::time::sleep(wait).await;
            retries += 1;
        }
    }

    async fn send(&self, request: RequestBuilder) -> reqwest::Result<Response> {
        let (client, request) = request.build_split();
        let request = request?;
        // The registry may name another host for an upload.
        let is_ours = request.url().origin() == self.base.origin();
        let authorization =
            if is_ours { self.authorization.lock().await.clone() } else { Authorization::Anonymous };
        let request = RequestBuilder::from_parts(client, request);
        let request = match authorization {
            Authorization::Anonymous => request,
            Authorization::Basic => self.with_credentials(request),
            Authorization::Bearer(token) => request.bearer_auth(token),
        };
        request.send().await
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
            let registry = &self.reference.registry;
            return Err(Error::Registry(format!("{registry} names no secure token service")));
        };
        let scope = format!("repository:{}:{}", self.reference.repository, self.actions);
        let query: Vec<_> =
            parameters.remove_entry("service").into_iter().chain([("scope".into(), scope)]).collect();
        let request = match &self.credentials {
            Some(Credentials { username, password }) if username == IDENTITY_TOKEN => {
                let mut form = form_urlencoded::Serializer::new(String::new());
                form.append_pair("grant_type", "refresh_token").append_pair("client_id", "aenv");
                form.append_pair("refresh_token", password);
                let request =
                    self.client.post(realm).header("content-type", "application/x-www-form-urlencoded");
                request.body(form.extend_pairs(&query).finish())
            }
            _ => self.with_credentials(self.client.get(realm).query(&query)),
        };
        let response = self.check(request.send().await?)?;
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
        let reference = &self.reference;
        let status = response.status();
        match status.as_u16() {
            200..300 => Ok(response),
            404 => Err(Error::NotFound(format!(
                "{reference} was not found in its registry: check the name and tag"
            ))),
            401 | 403 => Err(Error::Denied(format!(
                "the registry denied access to {reference}: check the name, or run `docker login {}`",
                reference.registry
            ))),
            429 => Err(Error::Registry(format!(
                "the registry's rate limit is reached for {reference}: try later, run `docker login`, or use --registry-mirror"
            ))),
            _ => Err(Error::Registry(format!(
                "the registry answered {status} for {reference}: try again later"
            ))),
        }
    }
}

pub(super) async fn document(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        if bytes.len() as u64 > MAX_DOCUMENT {
            return Err(Error::OverLimit("a manifest or configuration is over the limit of 8 MiB".into()));
        }
    }
    Ok(bytes)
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
}
