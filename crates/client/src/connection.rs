//! Sends requests to the server, and turns its error responses into errors.

use std::sync::{Arc, OnceLock};

use aenv_guest_protocol::archive::Chunks;
use aenv_tls::Trust;
use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use reqwest::header::HeaderMap;
use reqwest::{Body, Client, Method, RequestBuilder, Response, Url};
use serde::Serialize;
use serde_json::Value;

use crate::output::as_text;
use crate::progress;

const KEY_HEADER: &str = "x-api-key";

#[derive(Clone)]
pub(super) struct Connection {
    client: Client,
    base: Url,
    key: String,
}

impl Connection {
    pub(super) fn new(url: &str, key: &str) -> Result<Self> {
        let base = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base =
            base.with_context(|| format!("{url:?} is not a server's address: write http://HOST:PORT"))?;
        // Following a redirect would send the key to another address.
        let mut client = aenv_image::http_client(&base).redirect(reqwest::redirect::Policy::none());
        if base.scheme() == "https" {
            // The HTTP client's own verifier ignores SSL_CERT_FILE on macOS.
            let mut trust = Trust::default();
            trust.add_system_roots();
            client = client.tls_backend_preconfigured(trust.into_config()?);
        }
        Ok(Self { client: client.build()?, base, key: key.into() })
    }

    /// Each part of `path` is escaped, so a name stays one segment whatever it holds.
    pub(super) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        self.client.request(method, url).header(KEY_HEADER, &self.key)
    }

    /// `path` and `query` are escaped already.
    pub(super) fn request_as_given(
        &self,
        method: Method,
        path: &str,
        query: Option<&str>,
        mut headers: HeaderMap,
    ) -> RequestBuilder {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        url.set_query(query);
        headers.remove(KEY_HEADER);
        self.client.request(method, url).headers(headers).header(KEY_HEADER, &self.key)
    }

    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        self.check(self.exchange(request).await?).await
    }

    /// Sends a streamed body. An error in the stream is reported as it is, because the HTTP client would hide it.
    pub(super) async fn upload(&self, call: RequestBuilder, body: Chunks, bar: &ProgressBar) -> Result<()> {
        let local_failure = Arc::new(OnceLock::new());
        let failure = local_failure.clone();
        let body = body.inspect_err(move |error| drop(failure.set(error.to_string())));
        let sent = self.send(call.body(Body::wrap_stream(progress::counted(body.boxed(), bar)))).await;
        match local_failure.get() {
            Some(failure) => Err(anyhow!("{failure}")),
            None => sent.map(drop),
        }
    }

    pub(super) async fn find_template(&self, name: &str) -> Result<Option<Value>> {
        let Some(response) = self.find(&["aenv", "v1", "templates", name]).await? else { return Ok(None) };
        Ok(response.json().await?)
    }

    pub(super) async fn find(&self, path: &[&str]) -> Result<Option<Response>> {
        let response = self.exchange(self.request(Method::GET, path)).await?;
        if response.status() == reqwest::StatusCode::NOT_FOUND {
            return Ok(None);
        }
        self.check(response).await.map(Some)
    }

    pub(super) async fn exchange(&self, request: RequestBuilder) -> Result<Response> {
        match request.send().await {
            Err(error) if aenv_tls::is_rejection(&error) => Err(error.without_url()).context(format!(
                "cannot make a secure connection to {}: use a name that its certificate has, and put its authority's \
                 certificate in the file that SSL_CERT_FILE names",
                self.base
            )),
            Err(error) if error.is_connect() => Err(error.without_url())
                .context(format!("cannot reach {}: start `aenv serve`, or set AENV_URL", self.base)),
            outcome => Ok(outcome?),
        }
    }

    async fn check(&self, response: Response) -> Result<Response> {
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(response).await) }
    }

    pub(super) async fn refusal(&self, response: Response) -> anyhow::Error {
        let status = response.status();
        match response.json::<Value>().await.unwrap_or_default()["message"].as_str() {
            Some(message) => anyhow!(message.lines().map(as_text).collect::<Vec<_>>().join("\n")),
            None => anyhow!("{} answered {status}: check that it is an aenv server", self.base),
        }
    }

    pub(super) async fn get(&self, path: &[&str]) -> Result<Value> {
        Ok(self.send(self.request(Method::GET, path)).await?.json().await?)
    }

    /// Fetches every page of a list.
    pub(super) async fn get_all(&self, path: &[&str], query: &[(&str, &str)]) -> Result<Value> {
        let mut items = Vec::new();
        let mut token = Some(String::new());
        while let Some(next) = token {
            let request = self.request(Method::GET, path).query(query);
            let page = self.send(request.query(&[("nextToken", next.as_str()), ("limit", "1000")])).await?;
            token = page.headers().get("x-next-token").and_then(|token| token.to_str().ok()).map(Into::into);
            items.extend(page.json::<Vec<Value>>().await?);
        }
        Ok(items.into())
    }

    /// An empty reply is returned as `null`.
    pub(super) async fn post(&self, path: &[&str], body: &impl Serialize) -> Result<Value> {
        let reply = self.send(self.request(Method::POST, path).json(body)).await?.bytes().await?;
        Ok(if reply.is_empty() { Value::Null } else { serde_json::from_slice(&reply)? })
    }

    pub(super) async fn delete(&self, path: &[&str]) -> Result<()> {
        self.send(self.request(Method::DELETE, path)).await.map(drop)
    }
}

pub(super) fn text<'a>(reply: &'a Value, key: &str) -> Result<&'a str> {
    reply[key].as_str().with_context(|| format!("the server's reply lacks {key}"))
}
