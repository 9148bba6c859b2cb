//! Requests to one repository on one server, with authentication and retries.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::header::{ACCEPT, RANGE, WWW_AUTHENTICATE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::{Mutex, OnceCell, watch};

use super::login::{IDENTITY_TOKEN, Source};
use super::reply::{self, MAX_WAIT, document, header};
use super::transport::Transport;
use crate::reference::DOCKER_HUB;
use crate::{Credentials, Error, Login, Reference, Registries, Result, oci};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
pub(super) const RETRIES: u32 = 4;
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// A challenge, and what answered it.
#[derive(Default)]
struct Authorization {
    challenge: Option<String>,
    credentials: Option<Credentials>,
    token: Option<String>,
}

pub(super) struct Endpoint {
    registries: Registries,
    base: Url,
    /// The name under which its logins are kept.
    pub(super) host: String,
    pub(super) reference: Reference,
    is_for_push: bool,
    retries: u32,
    logins: Vec<Source>,
    transport: OnceCell<Transport>,
    authorization: watch::Sender<Arc<Authorization>>,
    /// Requests that are refused together log in once.
    logging_in: Mutex<()>,
    /// Where the registry has redirected reads of each blob's ranges.
    locations: Mutex<HashMap<String, Url>>,
}

impl Endpoint {
    pub(super) fn origin(
        registries: &Registries,
        reference: &Reference,
        logins: Vec<Source>,
    ) -> Result<Self> {
        let host =
            if reference.registry == DOCKER_HUB { "registry-1.docker.io" } else { &reference.registry };
        Ok(Self {
            registries: registries.clone(),
            base: repository_url(&format!("https://{host}"), reference)?,
            host: reference.registry.clone(),
            reference: reference.clone(),
            is_for_push: false,
            retries: RETRIES,
            logins,
            transport: OnceCell::new(),
            authorization: watch::Sender::default(),
            logging_in: Mutex::default(),
            locations: Mutex::default(),
        })
    }

    /// A mirror gets only a login for its own host. It is not retried, because the registry is asked next.
    pub(super) fn mirror(registries: &Registries, reference: &Reference, url: &str) -> Result<Self> {
        let mut base = repository_url(url, reference)?;
        let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let in_url = base
            .password()
            .map(|password| Credentials { username: decode(base.username()), password: decode(password) });
        let _ = base.set_username("").and(base.set_password(None));
        let logins = registries.sources(in_url.map(Login::Password).map(Source::Given));
        Ok(Self {
            host: base.authority().into(),
            base,
            retries: 0,
            ..Self::origin(registries, reference, logins)?
        })
    }

    pub(super) fn for_push(self) -> Self {
        Self { is_for_push: true, ..self }
    }

    async fn transport(&self) -> Result<&Transport> {
        // A read timeout would expire while a large blob is being uploaded.
        let timeout = (!self.is_for_push).then_some(READ_TIMEOUT);
        self.transport.get_or_try_init(|| Transport::open(&self.registries, &self.base, timeout)).await
    }

    pub(super) async fn read(&self, method: Method, path: &str, range: Option<&str>) -> Result<Response> {
        let request = |Transport { client, .. }: &Transport, url: &str| {
            let request = client.request(method.clone(), url).header(ACCEPT, MANIFEST_TYPES);
            range.into_iter().fold(request, |request, range| request.header(RANGE, range))
        };
        // A signed location works for some minutes, and asking the registry for another doubles the time of a read.
        let known = self.locations.lock().await.get(path).cloned();
        if let Some(location) = known {
            let response = request(self.transport().await?, location.as_str()).send().await;
            if let Some(response) = response.ok().filter(|response| response.status().is_success()) {
                return Ok(response);
            }
            self.locations.lock().await.remove(path);
        }
        let response =
            self.call(|transport| Ok(request(transport, &format!("{}{path}", transport.base)))).await?;
        if range.is_some() && response.url().origin() != self.transport().await?.base.origin() {
            self.locations.lock().await.insert(path.into(), response.url().clone());
        }
        Ok(response)
    }

    /// Sends the request that `request` builds. Repeats it after a login, a rate limit or a transient failure.
    pub(super) async fn call(
        &self,
        request: impl Fn(&Transport) -> Result<RequestBuilder>,
    ) -> Result<Response> {
        let (began, mut retries) = (Instant::now(), 0);
        loop {
            let may_retry = retries < self.retries && began.elapsed() < MAX_WAIT;
            let asked = match self.attempt(&request).await {
                Ok(response) if may_retry && reply::is_transient(&response) => reply::retry_after(&response),
                Err(Error::Unavailable(_)) if may_retry => None,
                outcome => return reply::check(outcome?, &self.reference).await,
            };
            tokio::time::sleep(asked.unwrap_or(Duration::from_millis(250 << retries))).await;
            retries += 1;
        }
    }

    /// If the token service fails, its response is the result.
    async fn attempt(&self, request: &impl Fn(&Transport) -> Result<RequestBuilder>) -> Result<Response> {
        let transport = self.transport().await?;
        let used = self.authorization.borrow().clone();
        let response = send(transport, request(transport)?, &used).await?;
        // Tokens expire, so any request may be refused. ECR then answers 403, with no challenge.
        let challenge = match response.status() {
            // Credentials never go to another host that a redirect has led to.
            _ if response.url().origin() != transport.base.origin() => None,
            StatusCode::UNAUTHORIZED => Some(header(&response, WWW_AUTHENTICATE).unwrap_or_default()),
            StatusCode::FORBIDDEN => used.challenge.as_deref(),
            _ => None,
        };
        let Some(challenge) = challenge.map(str::to_owned) else { return Ok(response) };

        let alone = self.logging_in.lock().await;
        let current = self.authorization.borrow().clone();
        if !Arc::ptr_eq(&current, &used) {
            drop(alone);
            return send(transport, request(transport)?, &current).await;
        }
        let mut refusal = None;
        for source in &self.logins {
            let outcome = match source.credentials(&self.host, self.registries.ecr_endpoint.as_deref()).await
            {
                Ok(None) => continue,
                Ok(credentials) => self.try_login(request, &challenge, credentials).await,
                Err(error) => Err(error),
            };
            match outcome {
                Ok(response) if !is_refusal(&response) => return Ok(response),
                // The first login is the one that the user is most likely to know of.
                outcome => drop(refusal.get_or_insert(outcome)),
            }
        }
        match refusal {
            Some(refusal) => refusal,
            None => self.try_login(request, &challenge, None).await,
        }
    }

    async fn try_login(
        &self,
        request: &impl Fn(&Transport) -> Result<RequestBuilder>,
        challenge: &str,
        credentials: Option<Credentials>,
    ) -> Result<Response> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let transport = self.transport().await?;
        let mut answer = Authorization { challenge: Some(challenge.into()), credentials, token: None };
        if let Some(parameters) = reply::bearer_parameters(challenge) {
            let response =
                self.token_request(transport, parameters, answer.credentials.take())?.send().await?;
            if !response.status().is_success() {
                return Ok(response);
            }
            let grant: Grant = oci::parse(&document(response).await?, "the registry's token")?;
            answer.token = grant.token.or(grant.access_token);
        }
        let response = send(transport, request(transport)?, &answer).await?;
        if !is_refusal(&response) {
            self.authorization.send_replace(answer.into());
        }
        Ok(response)
    }

    fn token_request(
        &self,
        Transport { client, base }: &Transport,
        mut parameters: HashMap<String, String>,
        credentials: Option<Credentials>,
    ) -> Result<RequestBuilder> {
        let realm = parameters.remove("realm").and_then(|realm| Url::parse(&realm).ok());
        let Some(realm) = realm.filter(|realm| realm.scheme() == "https" || base.scheme() == "http") else {
            return Err(Error::Registry(format!("{} names no secure token service", self.host)));
        };
        // A mirror may know the repository by another name, so the challenge's scope is the one that counts.
        let repository = base.path().split_once("/v2/").unwrap_or_default().1.trim_end_matches('/');
        let usual =
            format!("repository:{repository}:{}", if self.is_for_push { "pull,push" } else { "pull" });
        let scopes = parameters.remove("scope").unwrap_or(usual);
        let mut query =
            Vec::from_iter(parameters.get("service").map(|service| ("service", service.as_str())));
        Ok(match credentials {
            Some(Credentials { username, password }) if username == IDENTITY_TOKEN => {
                query.extend([("grant_type", "refresh_token"), ("client_id", "aenv")]);
                query.extend([("refresh_token", password.as_str()), ("scope", &scopes)]);
                let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
                client.post(realm).header("content-type", "application/x-www-form-urlencoded").body(form)
            }
            credentials => {
                query.extend(scopes.split(' ').map(|scope| ("scope", scope)));
                credentials.iter().fold(client.get(realm).query(&query), with_credentials)
            }
        })
    }
}

async fn send(transport: &Transport, request: RequestBuilder, given: &Authorization) -> Result<Response> {
    let (client, request) = request.build_split();
    let request = request?;
    // The registry may name another host for an upload.
    let is_ours = request.url().origin() == transport.base.origin();
    let mut request = RequestBuilder::from_parts(client, request);
    if is_ours {
        request = given.credentials.iter().fold(request, with_credentials);
        request = given.token.iter().fold(request, RequestBuilder::bearer_auth);
    }
    Ok(request.send().await?)
}

fn with_credentials(
    request: RequestBuilder,
    Credentials { username, password }: &Credentials,
) -> RequestBuilder {
    request.basic_auth(username, Some(password))
}

fn is_refusal(response: &Response) -> bool {
    matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

/// Harbor and ECR keep each registry that they mirror below a prefix, which is written as `https://HOST/v2/PREFIX`.
fn repository_url(server: &str, reference: &Reference) -> Result<Url> {
    let malformed =
        |error| Error::Invalid(format!("the address of {} is malformed: {error}", reference.registry));
    let mut url = Url::parse(server).map_err(malformed)?;
    let prefix = url.path().trim_end_matches('/');
    let version = if prefix.split('/').any(|segment| segment == "v2") { "" } else { "/v2" };
    url.set_path(&format!("{prefix}{version}/{}/", reference.repository));
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirrors_path_goes_before_the_repository() {
        let reference = "ubuntu".parse().unwrap();
        for (path, expected) in
            [("", "/v2"), ("/v2/", "/v2"), ("/v2/hub", "/v2/hub"), ("/cache/", "/cache/v2")]
        {
            let url = repository_url(&format!("https://mirror.test{path}"), &reference).unwrap();
            assert_eq!(url.path(), format!("{expected}/library/ubuntu/"));
        }
    }
}
