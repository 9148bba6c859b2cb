//! The API calls that are measured. The client records what it creates, so that it deletes that and nothing else.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_api_types::{Info, NodeStatus};
use aenv_sync::lock;
use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use reqwest::{Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::program;

/// The sandboxes' timeout in seconds, which bounds how long they outlive a benchmark that is killed.
const SANDBOX_TIMEOUT: u32 = 900;
const MAX_POLLS: usize = 100;

pub struct Client {
    http: reqwest::Client,
    url: String,
    key: String,
    /// The URL paths of the sandboxes and templates to delete.
    created: Mutex<Vec<String>>,
}

#[derive(Deserialize)]
pub(crate) struct Sandbox {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "envdAccessToken")]
    token: String,
}

/// The time that a call took, in milliseconds.
#[derive(Clone, Default)]
pub(crate) struct Timed {
    pub(crate) whole: f64,
    /// From the reply's `Server-Timing`.
    pub(crate) phases: BTreeMap<String, f64>,
}

impl Timed {
    fn of(response: &Response, began: Instant) -> Self {
        let header = response.headers().get("server-timing").and_then(|value| value.to_str().ok());
        let phase = |entry: &str| {
            let (name, time) = entry.trim().split_once(";dur=")?;
            Some((name.to_owned(), time.parse().ok()?))
        };
        let phases = header.unwrap_or_default().split(',').filter_map(phase).collect();
        Self { whole: since(began), phases }
    }
}

pub(crate) fn since(began: Instant) -> f64 {
    began.elapsed().as_secs_f64() * 1000.0
}

impl Client {
    pub fn new(url: &str, key: String) -> Result<Self> {
        let http =
            aenv_image::http_client(&url.parse()?).redirect(reqwest::redirect::Policy::none()).build()?;
        Ok(Self { http, url: url.trim_end_matches('/').into(), key, created: Mutex::default() })
    }

    pub async fn info(&self) -> Result<Info> {
        Ok(send(self.request(Method::GET, "/aenv/v1/info")).await?.json().await?)
    }

    pub(crate) async fn node(&self) -> Result<NodeStatus> {
        Ok(send(self.request(Method::GET, "/aenv/v1/node")).await?.json().await?)
    }

    /// Waits until the server has filled its pools, finished its uploads and stopped the VMs of paused sandboxes.
    /// A server that has other work may never do so, and is waited for only so long.
    pub(crate) async fn settle(&self, with_pool: bool) -> Result<()> {
        if !with_pool {
            send(self.request(Method::DELETE, "/aenv/v1/node/spares")).await?;
        }
        for _ in 0..MAX_POLLS {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let store: Value = send(self.request(Method::GET, "/aenv/v1/store")).await?.json().await?;
            let node = self.node().await?;
            let is_pool_full = node.pooled_vmms >= node.pool_size && node.pooled_vms_due == 0;
            if store["uploadsWaiting"] == 0 && node.kept_vms == 0 && (is_pool_full || !with_pool) {
                break;
            }
        }
        Ok(())
    }

    /// Returns the template's ID.
    pub(crate) async fn import(&self, name: &str, layers: Vec<Vec<u8>>) -> Result<String> {
        let digests: Vec<_> = layers.iter().map(|tar| aenv_image::Digest::of(tar).to_string()).collect();
        for (digest, tar) in digests.iter().zip(layers) {
            send(self.request(Method::PUT, &format!("/aenv/v1/layers/{digest}")).body(tar)).await?;
        }
        let (_, template) = self.post("/aenv/v1/images", json!({"name": name, "layers": digests})).await?;
        self.track_template(&template["templateID"])
    }

    /// The time of a create, a resume or a fork runs until a process has run in each guest.
    pub(crate) async fn create(&self, template: &str) -> Result<(Timed, Sandbox)> {
        let began = Instant::now();
        let (timed, reply) =
            self.post("/v2/sandboxes", json!({"templateID": template, "timeout": SANDBOX_TIMEOUT})).await?;
        let sandbox = self.track_sandbox(reply)?;
        self.run(&sandbox).await?;
        Ok((Timed { whole: since(began), ..timed }, sandbox))
    }

    pub(crate) async fn resume(&self, sandbox: &Sandbox) -> Result<Timed> {
        let began = Instant::now();
        let path = format!("/v2/sandboxes/{}/connect", sandbox.id);
        let (timed, _) = self.post(&path, json!({"timeout": SANDBOX_TIMEOUT})).await?;
        self.run(sandbox).await?;
        Ok(Timed { whole: since(began), ..timed })
    }

    pub(crate) async fn fork(&self, sandbox: &Sandbox, count: usize) -> Result<(Timed, Vec<Sandbox>)> {
        let began = Instant::now();
        let path = format!("/sandboxes/{}/fork", sandbox.id);
        let (timed, reply) = self.post(&path, json!({"count": count, "timeout": SANDBOX_TIMEOUT})).await?;
        let note =
            |child: &Value| self.track_sandbox(child["sandbox"].clone()).with_context(|| child.to_string());
        let children: Vec<_> = reply.as_array().into_iter().flatten().map(note).collect();
        let children = children.into_iter().collect::<Result<Vec<_>>>()?;
        try_join_all(children.iter().map(|child| self.run(child))).await?;
        Ok((Timed { whole: since(began), ..timed }, children))
    }

    pub(crate) async fn pause(&self, sandbox: &Sandbox) -> Result<Timed> {
        Ok(self.post(&format!("/sandboxes/{}/pause", sandbox.id), json!({})).await?.0)
    }

    pub(crate) async fn snapshot(&self, sandbox: &Sandbox) -> Result<Timed> {
        let (timed, snapshot) = self.post(&format!("/sandboxes/{}/snapshots", sandbox.id), json!({})).await?;
        self.track_template(&snapshot["snapshotID"]).map(|_| timed)
    }

    pub(crate) async fn kill(&self, sandbox: Sandbox) -> Result<()> {
        let path = format!("/sandboxes/{}", sandbox.id);
        lock(&self.created).retain(|created| *created != path);
        send(self.request(Method::DELETE, &path)).await.map(drop)
    }

    pub(crate) async fn clean_up(&self) -> Result<()> {
        let created = std::mem::take(&mut *lock(&self.created));
        let mut outcome = Ok(());
        for path in created.iter().rev() {
            outcome = outcome.and(send(self.request(Method::DELETE, path)).await.map(drop));
        }
        outcome
    }

    /// Runs the program, and returns the time that it took.
    pub(crate) async fn run(&self, Sandbox { id, token }: &Sandbox) -> Result<f64> {
        let began = Instant::now();
        let request = self.http.post(format!("{}{}", self.url, program::START_PATH)).body(program::request());
        let headers =
            program::HEADERS.into_iter().chain([("e2b-sandbox-id", &id[..]), ("x-access-token", token)]);
        let request = headers.fold(request, |request, (name, value)| request.header(name, value));
        program::check_reply(&send(request).await?.bytes().await?).map(|()| since(began))
    }

    async fn post(&self, path: &str, body: Value) -> Result<(Timed, Value)> {
        let began = Instant::now();
        let response = send(self.request(Method::POST, path).json(&body)).await?;
        let timed = Timed::of(&response, began);
        Ok((timed, serde_json::from_slice(&response.bytes().await?).unwrap_or_default()))
    }

    fn track_sandbox(&self, reply: Value) -> Result<Sandbox> {
        let sandbox: Sandbox = serde_json::from_value(reply)?;
        lock(&self.created).push(format!("/sandboxes/{}", sandbox.id));
        Ok(sandbox)
    }

    fn track_template(&self, id: &Value) -> Result<String> {
        let id = id.as_str().context("the server's reply has no ID")?;
        lock(&self.created).push(format!("/templates/{id}"));
        Ok(id.into())
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).header("x-api-key", &self.key)
    }
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response =
        request.send().await.context("the server does not answer: start `aenv serve`, or set AENV_URL")?;
    if !response.status().is_success() {
        let status = response.status();
        let reply = response.json::<Value>().await.unwrap_or_default();
        bail!("the server answered {status}: {}", reply["message"]);
    }
    Ok(response)
}
