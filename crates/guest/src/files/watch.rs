//! The routes that watch a directory: as a stream, or by polling.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::connect::Code;
use aenv_sync::lock;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::watcher::{Options, Watcher};
use crate::agent::Agent;
use crate::caller::Caller;
use crate::changes::Readiness;
use crate::rpc::{Error, Incoming, Result, Unary, keepalive_interval, outgoing};

pub(super) fn routes(agent: Agent) -> Router<Agent> {
    Router::new()
        .route("/filesystem.Filesystem/WatchDir", post(watch))
        .route("/filesystem.Filesystem/CreateWatcher", post(create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove))
        .with_state(Arc::new(Service { agent, polled: Mutex::default(), next_id: AtomicU64::new(0) }))
}

type Shared = State<Arc<Service>>;
type Reply = Result<Json<Value>>;

struct Service {
    agent: Agent,
    /// The watchers that clients poll, by ID.
    polled: Mutex<HashMap<String, Polled>>,
    next_id: AtomicU64,
}

struct Polled {
    watcher: Arc<Mutex<Watcher>>,
    /// Reads events between polls, so that new directories are watched too.
    _collector: AbortOnDropHandle<()>,
}

async fn open(agent: &Agent, headers: &HeaderMap, options: Options) -> Result<(Watcher, Readiness)> {
    let open = |caller: &Caller| Watcher::new(caller.files.clone(), caller.resolve(&options.path), options);
    let watcher = Caller::of_rpc(agent, headers, None)?.blocking(open).await?;
    let readiness = Readiness::of(watcher.inotify.try_clone()?)?;
    Ok((watcher, readiness))
}

async fn watch(State(service): Shared, headers: HeaderMap, body: Body) -> Response {
    let keepalive = keepalive_interval(&headers);
    let opened = async { open(&service.agent, &headers, Incoming::only(body).await?).await };
    outgoing(opened.await.map(|opened| {
        let batches = stream::try_unfold(opened, move |(mut watcher, readiness)| async move {
            let batch = match tokio::time::timeout(keepalive, readiness.wait()).await {
                Ok(_) => watcher.take()?.iter().map(|event| json!({"filesystem": event})).collect(),
                Err(_) => vec![json!({"keepalive": {}})],
            };
            Result::Ok(Some((stream::iter(batch).map(Ok), (watcher, readiness))))
        });
        stream::iter([Ok(json!({"start": {}}))]).chain(batches.try_flatten())
    }))
}

async fn create(State(service): Shared, headers: HeaderMap, Unary(options): Unary<Options>) -> Reply {
    let (watcher, readiness) = open(&service.agent, &headers, options).await?;
    let watcher = Arc::new(Mutex::new(watcher));
    let collected = watcher.clone();
    let collector = tokio::spawn(async move {
        while readiness.wait().await.is_ok() {
            lock(&collected).collect();
        }
    });
    let id = format!("w{}", service.next_id.fetch_add(1, Ordering::Relaxed));
    lock(&service.polled)
        .insert(id.clone(), Polled { watcher, _collector: AbortOnDropHandle::new(collector) });
    Ok(Json(json!({"watcherId": id})))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Select {
    watcher_id: String,
}

impl Select {
    fn unknown(&self) -> Error {
        Error::new(Code::NotFound, format!("watcher with id {:?} not found", self.watcher_id))
    }
}

async fn events(State(service): Shared, Unary(select): Unary<Select>) -> Reply {
    let watchers = lock(&service.polled);
    let events = lock(&watchers.get(&select.watcher_id).ok_or_else(|| select.unknown())?.watcher).take()?;
    Ok(Json(json!({"events": events})))
}

async fn remove(State(service): Shared, Unary(select): Unary<Select>) -> Reply {
    lock(&service.polled).remove(&select.watcher_id).ok_or_else(|| select.unknown())?;
    Ok(Json(json!({})))
}
