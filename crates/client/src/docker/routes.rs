//! What the relay does before and after it passes a request on.

use std::sync::Arc;

use aenv_api_types::docker::{EXEC_OPTIONS, HostLinks, RELAY_HEADER, SANDBOX_HEADER};
use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use reqwest::{Body, Method, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::engine::{Engine, Refusal, Response, error_reply, invalid, json_reply};
use super::images;
use super::links::Links;
use super::streams::{BrokenExecs, pass_on, read_ahead, then};
use crate::connection::text;

/// The same as the server's.
const MAX_BODY: usize = 2 << 20;

pub(super) struct Relay {
    engine: Engine,
    pub(super) links: Arc<Links>,
    broken_execs: BrokenExecs,
}

impl Relay {
    pub(super) fn new(engine: Engine, links: Arc<Links>) -> Self {
        Self { engine, links, broken_execs: BrokenExecs::default() }
    }

    pub(super) async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response {
        self.route(request).await.unwrap_or_else(|error| error_reply(&error))
    }

    async fn route(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Response> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        if head.headers.contains_key(UPGRADE) {
            head.headers.insert(RELAY_HEADER, "[]".parse()?);
        }
        let path = Vec::from_iter(
            head.uri
                .path()
                .split('/')
                .skip(1)
                .map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()),
        );
        let path = Vec::from_iter(path.iter().map(String::as_str).skip_while(|part| part.starts_with("v1.")));
        match (head.method.as_str(), &path[..]) {
            ("POST", ["build"]) => images::build(self.engine.clone(), &head, body).await,
            ("POST", ["images", "load"]) => images::load(&self.engine, body).await,
            ("POST", ["containers", "create"]) => {
                detached(async move { self.create(head, body).await }).await
            }
            ("POST", ["exec", exec, "start"]) => self.start_exec((*exec).into(), head, body, upgrade).await,
            ("GET", ["exec", exec, "json"]) => {
                self.broken_execs.check(exec)?;
                self.forward(&head, body, upgrade).await
            }
            ("GET", ["containers", _, "logs"]) => {
                Ok(read_ahead(self.engine.forward(&head, Body::wrap(body)).await?))
            }
            (_, ["containers", name, action @ ..])
                if !matches!(*name, "json" | "prune") && needs_links(action) =>
            {
                let action = action.join("/");
                let is_start = action == "start";
                let reply = match self.links.find(name).await {
                    Some(id) => detached(self.clone().on_linked(id, action, head, body, upgrade)).await,
                    None => self.forward(&head, body, upgrade).await,
                };
                if is_start && !reply.as_ref().is_ok_and(|reply| reply.status().as_u16() < 400) {
                    self.remove_unstarted(name).await;
                }
                reply
            }
            _ => self.forward(&head, body, upgrade).await,
        }
    }

    async fn forward(&self, head: &Parts, body: Incoming, upgrade: OnUpgrade) -> Result<Response> {
        Ok(pass_on(upgrade, self.engine.forward(head, Body::wrap(body)).await?, std::future::ready))
    }

    /// After a failed start, `docker run --rm` waits until the container has been removed.
    async fn remove_unstarted(&self, name: &str) {
        if let Ok(Some(view)) = self.engine.inspect(name).await
            && view["HostConfig"]["AutoRemove"] == true
            && view["State"]["Status"] == "created"
        {
            let _ = self.engine.0.exchange(self.engine.request(Method::DELETE, name, &[])).await;
        }
    }

    async fn create(&self, mut head: Parts, body: Incoming) -> Result<Response> {
        #[derive(Deserialize)]
        struct Create {
            #[serde(rename = "HostConfig")]
            links: Option<HostLinks>,
        }
        let body = collect(body).await?;
        let request =
            serde_json::from_slice::<Create>(body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&body));
        let links = request
            .map_err(|error| invalid(format!("the request's JSON is wrong: {error}")))?
            .links
            .unwrap_or_default();
        let binds = Links::binds_of(&links)?;
        head.headers.insert(RELAY_HEADER, "[]".parse()?);
        let (reply, created) = buffered(self.engine.forward(&head, body).await?).await?;
        if reply.status().is_success() {
            let sandbox = reply
                .headers()
                .get(SANDBOX_HEADER)
                .context("the server is older than this client: upgrade it")?;
            self.links.add(text(&created, "Id")?, sandbox.to_str()?, &links, binds).await?;
        }
        Ok(reply)
    }

    async fn start_exec(
        self: Arc<Self>,
        exec: String,
        mut head: Parts,
        body: Incoming,
        upgrade: OnUpgrade,
    ) -> Result<Response> {
        let linked = self.links.find_by_exec(&exec);
        if let Some(id) = &linked {
            // Docker's CLI shows only the status of a refused upgrade.
            self.links.sync(id).await.inspect_err(|error| eprintln!("aenv: {error:#}"))?;
        }
        let options = collect(body).await?;
        head.uri =
            format!("{}?{EXEC_OPTIONS}={}", head.uri.path(), percent_encode(&options, NON_ALPHANUMERIC))
                .parse()?;
        head.headers.remove(CONTENT_LENGTH);
        head.headers.remove(TRANSFER_ENCODING);
        let reply = self.engine.forward(&head, Bytes::new()).await?;
        let at_end = async move |mut outcome: Result<()>| {
            if let (Ok(()), Some(id)) = (&outcome, &linked) {
                outcome = self.links.sync(id).await;
            }
            outcome.inspect_err(|error| self.broken_execs.add(exec, error))
        };
        Ok(match reply.status() {
            StatusCode::OK => then(reply, at_end),
            _ => pass_on(upgrade, reply, at_end),
        })
    }

    /// Whatever tells a client that the container has stopped waits until its files are back.
    async fn on_linked(
        self: Arc<Self>,
        id: String,
        action: String,
        mut head: Parts,
        body: Incoming,
        upgrade: OnUpgrade,
    ) -> Result<Response> {
        let (engine, links, body) = (&self.engine, &self.links, Body::wrap(body));
        match action.as_str() {
            "start" | "restart" => {
                let start = async |ports: &[_]| {
                    head.headers.insert(RELAY_HEADER, serde_json::to_string(ports)?.parse()?);
                    Ok(engine.forward(&head, body).await?.into())
                };
                links.start(&id, start).await
            }
            "attach" => {
                let reply = engine.forward(&head, body).await?;
                Ok(pass_on(upgrade, reply, async move |outcome| {
                    outcome.and(self.links.settle(&id).await.map(drop))
                }))
            }
            "wait" => {
                let reply = engine.forward(&head, body).await?;
                let status = reply.status();
                let outcome = stream::once(async move {
                    let outcome = reply.bytes().await?;
                    let failure = self.links.settle(&id).await.err().filter(|_| status.is_success());
                    reqwest::Result::Ok(failure.map_or(outcome, |error| format!("aenv: {error:#}\n").into()))
                });
                Ok(json_reply(status, Body::wrap_stream(outcome)))
            }
            "archive" => {
                links.sync(&id).await?;
                let reply = engine.forward(&head, body).await?;
                if head.method == "PUT" {
                    links.sync(&id).await?;
                }
                Ok(reply.into())
            }
            "" => {
                links.rescue(&id).await;
                let reply = engine.forward(&head, body).await?;
                if reply.status().is_success() {
                    links.forget(&id).await;
                }
                Ok(reply.into())
            }
            _ => {
                let (reply, view) = buffered(engine.forward(&head, body).await?).await?;
                if reply.status().as_u16() < 400 && view["State"]["Running"] != true {
                    links.settle(&id).await?;
                }
                Ok(reply)
            }
        }
    }
}

async fn collect(mut body: Incoming) -> Result<Bytes> {
    if let Ok(whole) = Limited::new(&mut body, MAX_BODY).collect().await {
        return Ok(whole.to_bytes());
    }
    // Reading on for a while lets a client that is still sending see the refusal.
    let _ = Limited::new(body, 16 * MAX_BODY).collect().await;
    let message = "the body is over the limit of 2 MiB: send large data as files";
    Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, message.into()).into())
}

fn needs_links(action: &[&str]) -> bool {
    matches!(action, [] | ["start" | "restart" | "attach" | "wait" | "archive" | "stop" | "kill" | "json"])
}

/// A client that hangs up must not leave a record or a copy half made.
async fn detached(work: impl Future<Output = Result<Response>> + Send + 'static) -> Result<Response> {
    tokio::spawn(work).await?
}

/// Also returns the reply's JSON, or null if it has none.
async fn buffered(reply: reqwest::Response) -> Result<(Response, Value)> {
    let (head, body) = Response::from(reply).into_parts();
    let body: Bytes = body.collect().await?.to_bytes();
    let view = serde_json::from_slice(&body).unwrap_or_default();
    Ok((Response::from_parts(head, body.into()), view))
}
