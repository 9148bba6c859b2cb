//! Reading from one repository of a registry, or from its mirrors.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_util::{Stream, stream};
use reqwest::header::CONTENT_RANGE;
use reqwest::{Method, Response, StatusCode};
use tokio::sync::watch;

use super::endpoint::{Endpoint, RETRIES};
use super::login::Source;
use super::reply::{document, header};
use crate::oci::{self, Documents};
use crate::{Digest, Error, Login, Recipe, Reference, Registries, Result};

/// How long a mirror that has failed is left out, so that it does not delay each of an image's reads.
const MIRROR_BACKOFF: Duration = Duration::from_secs(30);
const MAX_CACHED_BYTES: usize = 32 << 20;

pub struct Registry {
    /// Each with the time of its last failure.
    mirrors: Vec<(Endpoint, watch::Sender<Option<Instant>>)>,
    origin: Endpoint,
}

impl Registries {
    /// The logins to try are `given`, then that of the project `owner`, and then the server's.
    pub fn open(&self, reference: &Reference, owner: Option<&str>, given: Option<Login>) -> Result<Registry> {
        Registry::new(self, reference, owner, given.map(Source::Given))
    }
}

impl Registry {
    pub(super) fn new(
        registries: &Registries,
        reference: &Reference,
        owner: Option<&str>,
        first: Option<Source>,
    ) -> Result<Self> {
        let mirrors = registries.mirrors.iter().filter(|(registry, _)| *registry == reference.registry);
        let mirror =
            |(_, url): &(_, String)| Ok((Endpoint::mirror(registries, reference, url)?, Default::default()));
        let projects = Source::Saved(registries.project_login_file(owner, &reference.registry));
        Ok(Self {
            mirrors: mirrors.map(mirror).collect::<Result<_>>()?,
            origin: Endpoint::origin(
                registries,
                reference,
                registries.sources(first.into_iter().chain([projects])),
            )?,
        })
    }

    /// Returns the digest that the reference stands for now, and its image.
    ///
    /// Docker Hub counts each GET of a manifest against its rate limit, and no HEAD. So this asks with HEAD, which also
    /// proves the right to the image, and gets only the documents that `cache` lacks.
    pub async fn recipe(&self, cache: &DocumentCache) -> Result<(Digest, Recipe)> {
        let documents = Cached { registry: self, cache };
        let bytes = match self.digest().await?.and_then(|digest| documents.get(&digest)) {
            Some(bytes) => bytes,
            None => documents.keep(document(self.get(&self.manifest_path(), None).await?).await?),
        };
        let (digest, wanted) = (Digest::of(&bytes), &self.origin.reference.digest);
        wanted.iter().try_for_each(|wanted| wanted.expect(&digest, "the manifest"))?;
        Ok((digest, oci::resolve(oci::parse(&bytes, "the manifest")?, &documents).await?))
    }

    /// The digest that the reference stands for now, if the registry tells it in reply to a HEAD.
    pub async fn digest(&self) -> Result<Option<Digest>> {
        match self.read(Method::HEAD, &self.manifest_path(), None).await {
            Ok(response) => {
                Ok(header(&response, "docker-content-digest").and_then(|it| it.to_owned().try_into().ok()))
            }
            Err(error @ Error::Unavailable(_)) => Err(error),
            // The reply to a GET says why.
            Err(_) => Ok(None),
        }
    }

    fn manifest_path(&self) -> String {
        let Reference { digest, tag, .. } = &self.origin.reference;
        format!("manifests/{}", digest.as_ref().map_or(tag.clone(), Digest::to_string))
    }

    /// A transfer that breaks goes on from where it was. The caller checks the bytes against the digest.
    pub fn layer(&self, digest: &Digest) -> impl Stream<Item = Result<Bytes>> + Send {
        let download = Download { registry: self, path: format!("blobs/{digest}"), received: 0, body: None };
        stream::try_unfold(download, |mut it| async move { Ok(it.next().await?.map(|chunk| (chunk, it))) })
    }

    pub(super) async fn get(&self, path: &str, range: Option<&str>) -> Result<Response> {
        self.read(Method::GET, path, range).await
    }

    async fn read(&self, method: Method, path: &str, range: Option<&str>) -> Result<Response> {
        let is_due = |failed: &watch::Sender<Option<Instant>>| {
            failed.borrow().is_none_or(|at| at.elapsed() > MIRROR_BACKOFF)
        };
        for (mirror, failed) in self.mirrors.iter().filter(|(_, failed)| is_due(failed)) {
            match mirror.read(method.clone(), path, range).await {
                Ok(response) => return Ok(response),
                // The reply to a HEAD gives no reason, and a mirror may fetch an image only for a GET.
                Err(error) if method == Method::HEAD && !matches!(error, Error::Unavailable(_)) => {
                    return Err(error);
                }
                Err(error) => {
                    tracing::warn!("the mirror {} is passed over: {error}", mirror.host);
                    failed.send_replace(Some(Instant::now()));
                }
            }
        }
        let outcome = self.origin.read(method.clone(), path, range).await;
        if outcome.is_err() {
            // The mirrors may be all that there is.
            self.mirrors.iter().for_each(|(_, failed)| _ = failed.send_replace(None));
        }
        outcome
    }
}

struct Download<'a> {
    registry: &'a Registry,
    path: String,
    received: u64,
    /// The response, and how many of its next bytes have been received before.
    body: Option<(Response, u64)>,
}

impl Download<'_> {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut failures = 0;
        loop {
            let (mut response, mut repeated) = match self.body.take() {
                Some(body) => body,
                None => self.request().await?,
            };
            let mut chunk = match response.chunk().await {
                Ok(Some(chunk)) => chunk,
                Ok(None) => return Ok(None),
                Err(error) if failures == RETRIES => return Err(error.into()),
                Err(_) => {
                    failures += 1;
                    continue;
                }
            };
            let skipped = usize::try_from(repeated).unwrap_or(usize::MAX).min(chunk.len());
            chunk.advance(skipped);
            repeated -= skipped as u64;
            self.body = Some((response, repeated));
            if !chunk.is_empty() {
                self.received += chunk.len() as u64;
                return Ok(Some(chunk));
            }
        }
    }

    async fn request(&self) -> Result<(Response, u64)> {
        let range = (self.received > 0).then(|| format!("bytes={}-", self.received));
        let response = self.registry.get(&self.path, range.as_deref()).await?;
        let repeated = self.received - start_of(&response, self.received)?;
        Ok((response, repeated))
    }
}

/// Where in the blob the response starts: at `asked`, or at 0 if the server has ignored the range.
pub(super) fn start_of(response: &Response, asked: u64) -> Result<u64> {
    let is_as_asked =
        header(response, CONTENT_RANGE).is_some_and(|it| it.starts_with(&format!("bytes {asked}-")));
    match response.status() {
        StatusCode::PARTIAL_CONTENT if is_as_asked => Ok(asked),
        StatusCode::OK => Ok(0),
        _ => Err(Error::Registry("the registry sent another range than was asked for".into())),
    }
}

/// Recent manifests and configurations by their repository and digest, and their total size.
#[derive(Default)]
pub struct DocumentCache(Mutex<(HashMap<String, Bytes>, usize)>);

struct Cached<'a> {
    registry: &'a Registry,
    cache: &'a DocumentCache,
}

impl Cached<'_> {
    fn key(&self, digest: &Digest) -> String {
        format!("{}@{digest}", self.registry.origin.reference.repository())
    }

    fn get(&self, digest: &Digest) -> Option<Bytes> {
        self.cache.0.lock().ok()?.0.get(&self.key(digest)).cloned()
    }

    fn keep(&self, bytes: Vec<u8>) -> Bytes {
        let bytes = Bytes::from(bytes);
        if let Ok(mut cache) = self.cache.0.lock() {
            if cache.1 > MAX_CACHED_BYTES {
                *cache = Default::default();
            }
            cache.1 += bytes.len();
            cache.0.insert(self.key(&Digest::of(&bytes)), bytes.clone());
        }
        bytes
    }
}

impl Documents for Cached<'_> {
    async fn fetch(&self, kind: &str, digest: &Digest) -> Result<Vec<u8>> {
        if let Some(bytes) = self.get(digest) {
            return Ok(bytes.into());
        }
        Ok(self.keep(document(self.registry.get(&format!("{kind}/{digest}"), None).await?).await?).into())
    }
}
