//! The calls that are measured. It remembers what it has made, so as to remove that and nothing else.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_api_types::{Info, NodeStatus};
use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use reqwest::{Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::{Value, json};

/// In seconds. It bounds what a benchmark that is killed leaves running.
const TIMEOUT: u32 = 900;

pub struct Client {
    http: reqwest::Client,
    url: String,
    key: String,
    /// The paths at which to delete it all.
    made: Mutex<Vec<String>>,
}

#[derive(Deserialize)]
pub(crate) struct Sandbox {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "envdAccessToken")]
    token: String,
}

/// In milliseconds.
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
        Self {
            whole: since(began),
            phases: header.unwrap_or_default().split(',').filter_map(phase).collect(),
        }
    }

    pub(crate) fn sum(&self, phases: &[&str]) -> f64 {
        phases.iter().filter_map(|phase| self.phases.get(*phase)).sum()
    }
}

pub(crate) fn since(began: Instant) -> f64 {
    began.elapsed().as_secs_f64() * 1000.0
}

impl Client {
    pub fn new(url: &str, key: String) -> Result<Self> {
        let http =
            aenv_image::http_client(&url.parse()?).redirect(reqwest::redirect::Policy::none()).build()?;
        Ok(Self { http, url: url.trim_end_matches('/').into(), key, made: Mutex::default() })
    }

    pub async fn info(&self) -> Result<Info> {
        Ok(send(self.request(Method::GET, "/aenv/v1/info")).await?.json().await?)
    }

    pub(crate) async fn node(&self) -> Result<NodeStatus> {
        Ok(send(self.request(Method::GET, "/aenv/v1/node")).await?.json().await?)
    }

    /// Waits until the server has made its spares and uploaded all, or until that is plainly not about to happen.
    pub(crate) async fn settle(&self, with_spares: bool) -> Result<()> {
        if !with_spares {
            send(self.request(Method::DELETE, "/aenv/v1/node/spares")).await?;
        }
        for _ in 0..100 {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let store: Value = send(self.request(Method::GET, "/aenv/v1/store")).await?.json().await?;
            let node = self.node().await?;
            let has_spares = node.spares >= node.most_spares && node.standbys_due == 0;
            if store["uploadsWaiting"] == 0 && (has_spares || !with_spares) {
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
        self.note_template(&template["templateID"])
    }

    /// This and the other starts take until the agent has answered a request through the proxy.
    pub(crate) async fn create(&self, template: &str) -> Result<(Timed, Sandbox)> {
        let began = Instant::now();
        let (timed, reply) =
            self.post("/v2/sandboxes", json!({"templateID": template, "timeout": TIMEOUT})).await?;
        let sandbox = self.note_sandbox(reply)?;
        self.greet(&sandbox).await?;
        Ok((Timed { whole: since(began), ..timed }, sandbox))
    }

    pub(crate) async fn resume(&self, sandbox: &Sandbox) -> Result<Timed> {
        let (began, path) = (Instant::now(), format!("/v2/sandboxes/{}/connect", sandbox.id));
        let (timed, _) = self.post(&path, json!({"timeout": TIMEOUT})).await?;
        self.greet(sandbox).await?;
        Ok(Timed { whole: since(began), ..timed })
    }

    pub(crate) async fn fork(&self, sandbox: &Sandbox, count: usize) -> Result<(Timed, Vec<Sandbox>)> {
        let (began, path) = (Instant::now(), format!("/sandboxes/{}/fork", sandbox.id));
        let (timed, reply) = self.post(&path, json!({"count": count, "timeout": TIMEOUT})).await?;
        let note =
            |child: &Value| self.note_sandbox(child["sandbox"].clone()).with_context(|| child.to_string());
        let children: Vec<_> = reply.as_array().into_iter().flatten().map(note).collect();
        let children = children.into_iter().collect::<Result<Vec<_>>>()?;
        try_join_all(children.iter().map(|child| self.greet(child))).await?;
        Ok((Timed { whole: since(began), ..timed }, children))
    }

    pub(crate) async fn pause(&self, sandbox: &Sandbox) -> Result<Timed> {
        Ok(self.post(&format!("/sandboxes/{}/pause", sandbox.id), json!({})).await?.0)
    }

    pub(crate) async fn snapshot(&self, sandbox: &Sandbox) -> Result<Timed> {
        let (timed, snapshot) = self.post(&format!("/sandboxes/{}/snapshots", sandbox.id), json!({})).await?;
        self.note_template(&snapshot["snapshotID"]).map(|_| timed)
    }

    pub(crate) async fn kill(&self, sandbox: Sandbox) -> Result<()> {
        let path = format!("/sandboxes/{}", sandbox.id);
        self.made().retain(|made| *made != path);
        send(self.request(Method::DELETE, &path)).await.map(drop)
    }

    pub(crate) async fn clean_up(&self) -> Result<()> {
        let (made, mut outcome) = (std::mem::take(&mut *self.made()), Ok(()));
        for path in made.iter().rev() {
            outcome = outcome.and(send(self.request(Method::DELETE, path)).await.map(drop));
        }
        outcome
    }

    async fn greet(&self, Sandbox { id, token }: &Sandbox) -> Result<()> {
        let request = self.http.get(format!("{}/health", self.url));
        send(request.header("e2b-sandbox-id", id).header("x-access-token", token)).await.map(drop)
    }

    async fn post(&self, path: &str, body: Value) -> Result<(Timed, Value)> {
        let began = Instant::now();
        let response = send(self.request(Method::POST, path).json(&body)).await?;
        let timed = Timed::of(&response, began);
        Ok((timed, serde_json::from_slice(&response.bytes().await?).unwrap_or_default()))
    }

    fn note_sandbox(&self, reply: Value) -> Result<Sandbox> {
        let sandbox: Sandbox = serde_json::from_value(reply)?;
        self.made().push(format!("/sandboxes/{}", sandbox.id));
        Ok(sandbox)
    }

    fn note_template(&self, id: &Value) -> Result<String> {
        let id = id.as_str().context("the server's reply has no ID")?;
        self.made().push(format!("/templates/{id}"));
        Ok(id.into())
    }

    fn made(&self) -> std::sync::MutexGuard<'_, Vec<String>> {
        self.made.lock().expect("no holder panics")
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
        bail!(
            "the server answered {status}: {}",
            response.json::<Value>().await.unwrap_or_default()["message"]
        );
    }
    Ok(response)
}
