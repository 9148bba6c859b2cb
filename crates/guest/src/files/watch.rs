//! The routes that watch a directory: as a stream, or by polling.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::connect::Code;
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::unix::AsyncFd;
use tokio_util::task::AbortOnDropHandle;

use super::blocking;
use super::watcher::{Options, Watcher};
use crate::account::Caller;
use crate::lock;
use crate::rpc::{Empty, Error, Incoming, Result, Unary, keepalive_interval, outgoing};
use crate::server::{Agent, Shared};

/// Those that clients poll.
#[derive(Default)]
pub(crate) struct Watchers {
    by_id: Mutex<HashMap<String, Polled>>,
    made: AtomicU64,
}

struct Polled {
    watcher: Arc<Mutex<Watcher>>,
    /// Between polls, new directories must be watched too.
    _collector: AbortOnDropHandle<()>,
}

/// Says when a watcher has something to collect.
struct Bell(AsyncFd<OwnedFd>);

impl Bell {
    async fn rung(&self) -> io::Result<()> {
        self.0.readable().await.map(|mut readiness| readiness.clear_ready())
    }
}

async fn open(agent: &Agent, headers: &HeaderMap, options: Options) -> Result<(Watcher, Bell)> {
    let root = Caller::of_rpc(headers, &agent.identity())?.resolve(&options.path);
    let watcher = blocking(|| Watcher::new(root, options)).await?;
    // SAFETY: an `OwnedFd` stays open and the same until it is dropped.
    let bell = unsafe { AsyncFd::register(watcher.inotify.try_clone()?) }.map_err(io::Error::from)?;
    Ok((watcher, Bell(bell)))
}

pub(super) async fn stream(State(agent): Shared, headers: HeaderMap, body: Body) -> Response {
    let keepalive = keepalive_interval(&headers);
    let opened = async { open(&agent, &headers, Incoming::only(body).await?).await };
    outgoing(opened.await.map(|opened| {
        let batches = stream::try_unfold(opened, move |(mut watcher, bell)| async move {
            let batch = match tokio::time::timeout(keepalive, bell.rung()).await {
                Ok(_) => watcher.take()?.iter().map(|event| json!({"filesystem": event})).collect(),
                Err(_) => vec![json!({"keepalive": {}})],
            };
            Result::Ok(Some((stream::iter(batch).map(Ok), (watcher, bell))))
        });
        stream::iter([Ok(json!({"start": {}}))]).chain(batches.try_flatten())
    }))
}

pub(super) async fn create(
    State(agent): Shared,
    headers: HeaderMap,
    Unary(options): Unary<Options>,
) -> Result<Json<Value>> {
    let (watcher, bell) = open(&agent, &headers, options).await?;
    let watcher = Arc::new(Mutex::new(watcher));
    let collected = watcher.clone();
    let collector = tokio::spawn(async move {
        while bell.rung().await.is_ok() {
            lock(&collected).collect();
        }
    });
    let id = format!("w{}", agent.watchers.made.fetch_add(1, Ordering::Relaxed));
    lock(&agent.watchers.by_id)
        .insert(id.clone(), Polled { watcher, _collector: AbortOnDropHandle::new(collector) });
    Ok(Json(json!({"watcherId": id})))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Select {
    watcher_id: String,
}

impl Select {
    fn unknown(&self) -> Error {
        Error::new(Code::NotFound, format!("watcher with id {:?} not found", self.watcher_id))
    }
}

pub(super) async fn events(State(agent): Shared, Unary(select): Unary<Select>) -> Result<Json<Value>> {
    let watchers = lock(&agent.watchers.by_id);
    let events = lock(&watchers.get(&select.watcher_id).ok_or_else(|| select.unknown())?.watcher).take()?;
    Ok(Json(json!({"events": events})))
}

pub(super) async fn remove(State(agent): Shared, Unary(select): Unary<Select>) -> Result<Json<Empty>> {
    lock(&agent.watchers.by_id)
        .remove(&select.watcher_id)
        .map(|_| Json(Empty {}))
        .ok_or_else(|| select.unknown())
}
