//! Any node takes any call. One that is not for this node is passed on, and the next node decides afresh.

mod calls;
mod forks;
mod moves;
pub(crate) mod peers;
mod traffic;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::KeyHolder;
use aenv_cluster::{Cluster, Hop, Need, Undelivered};
use aenv_sandbox::{Node, Sandboxes};
use aenv_store::Store;
use aenv_types::{Id, Sandbox};
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::http::{Extensions, StatusCode};
use axum::response::Response;
use serde::de::DeserializeOwned;

pub(crate) use self::calls::{
    to_builder, to_named_node, to_new_builder, to_new_home, to_owner, to_templates_builder,
};
pub(crate) use self::moves::Drained;
pub(crate) use self::traffic::Found;
use crate::proxy::{end_hop, readdress};
use crate::{Error, Result, Scheme};

/// A node that gets a start after this many others keeps it, and waits for room.
const MAX_DECLINES: u8 = 3;
const MAX_HOPS: u8 = 8;
/// Beyond the lease, after which a dead node's sandboxes have a definite answer.
const TIMEOUT: Duration = Duration::from_secs(15);
/// Placement does without a manifest that the store is slow to give.
const MANIFEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long uploads may fail before a call that needs them does.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Routing {
    pub(crate) cluster: Arc<Cluster>,
    node: Arc<Node>,
    sandboxes: Sandboxes,
    store: Store,
    /// Where traffic for other nodes' sandboxes last went.
    owners: Mutex<HashMap<Id, Id>>,
}

/// Marks a reply that another node has made.
#[derive(Clone, Copy)]
struct PassedOn {
    /// Whether that was not the node that was asked.
    by_a_detour: bool,
}

/// One request's search for its node. `None` is always this one.
pub(crate) struct Journey<'a> {
    routing: &'a Routing,
    /// As the request came.
    hop: Hop,
    began: Instant,
}

impl Routing {
    pub fn new(cluster: Arc<Cluster>, node: Arc<Node>, sandboxes: Sandboxes, store: Store) -> Self {
        Self { cluster, node, sandboxes, store, owners: Mutex::default() }
    }

    pub(crate) fn journey(&self, request: &Extensions) -> Journey<'_> {
        let is_https = matches!(request.get(), Some(ConnectInfo(Scheme::Https)));
        let hop = request.get().cloned().unwrap_or(Hop { is_https, ..Hop::default() });
        Journey { routing: self, hop, began: Instant::now() }
    }

    /// Returns once every node can use the layers that this one has converted.
    pub(crate) async fn share_layers(&self) -> Result<()> {
        self.store.flush_conversions(UPLOAD_TIMEOUT).await.map_err(Error::unavailable)
    }

    /// Makes a `GET` on behalf of `holder`, unless the sandbox is not another node's.
    pub(crate) async fn ask_owner<T: DeserializeOwned>(
        &self,
        sandbox: &Sandbox,
        holder: &KeyHolder,
        target: &str,
    ) -> Option<Result<T>> {
        let owner = self.if_another(sandbox.node.clone())?;
        let hop = Hop { count: 1, holder: Some(holder.clone()), ..Hop::default() };
        let request = Request::get(target).body(Body::empty()).ok()?;
        Some(self.call(&owner, &hop, request).await)
    }

    /// For a JSON reply. A node that could not be asked is `MISDIRECTED_REQUEST`.
    async fn call<T: DeserializeOwned>(&self, node: &Id, hop: &Hop, request: Request) -> Result<T> {
        let response = match self.cluster.send(node, hop, request).await {
            Ok(response) => response,
            Err(Undelivered::Unsent(_)) => {
                return Err(unreachable(node).with_status(StatusCode::MISDIRECTED_REQUEST));
            }
            Err(Undelivered::Unanswered(cause)) => return Err(unanswered(node, &cause)),
        };
        let status = response.status();
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await;
        let body = body.map_err(|error| unanswered(node, &error.to_string()))?;
        if status.is_success() {
            return serde_json::from_slice(&body).map_err(Error::internal);
        }
        Err(Error::relayed(status, &body))
    }

    fn if_another(&self, node: Option<Id>) -> Option<Id> {
        node.filter(|node| node != self.cluster.id())
    }

    async fn need_for(&self, manifest: &Id) -> Need {
        match tokio::time::timeout(MANIFEST_TIMEOUT, self.node.manifest(manifest)).await {
            Ok(Ok(snapshot)) => Need::of(&snapshot),
            _ => Need::default(),
        }
    }
}

impl Journey<'_> {
    /// For something that is about to start. If no node can take it, this one tells the caller why.
    fn place(&self, need: Need) -> Option<Id> {
        let Routing { cluster, node, .. } = self.routing;
        let has_room = node.places() > 0;
        let can_take =
            has_room && need.platform.as_ref().is_none_or(|platform| node.platform().can_restore(platform));
        if (self.hop.count > 0 && can_take) || self.hop.count >= MAX_DECLINES {
            return None;
        }
        let not_on = (!has_room).then(|| cluster.id().clone());
        self.routing.if_another(cluster.place(&Need { not_on, ..need }))
    }

    async fn owner_of(&self, sandbox: &Sandbox, may_wake_it: bool) -> Option<Id> {
        match &sandbox.node {
            None if may_wake_it => self.place(self.routing.need_for(&sandbox.snapshot).await),
            owner => self.routing.if_another(owner.clone()),
        }
    }

    /// Gives the request back if the node cannot be reached. `hop` says what the request is.
    async fn pass_on(
        &self,
        node: &Id,
        hop: Hop,
        mut request: Request,
    ) -> Result<std::result::Result<Response, Box<Request>>> {
        if self.hop.count >= MAX_HOPS {
            return Err(Error::unavailable("the sandbox keeps moving between nodes: try again"));
        }
        end_hop(request.headers_mut());
        readdress(&mut request);
        let hop = Hop { count: self.hop.count + 1, is_https: self.hop.is_https, ..hop };
        match self.routing.cluster.send(node, &hop, request).await {
            Ok(mut response) => {
                end_hop(response.headers_mut());
                let by_a_detour = response.headers_mut().remove(peers::PASSED_ON).is_some();
                response.extensions_mut().insert(PassedOn { by_a_detour });
                Ok(Ok(response))
            }
            Err(Undelivered::Unsent(request)) => Ok(Err(request)),
            Err(Undelivered::Unanswered(cause)) => Err(unanswered(node, &cause)),
        }
    }

    /// Before the next try. Says whether there should be one.
    pub(crate) async fn wait(&self) -> bool {
        let (cluster, waited) = (&self.routing.cluster, self.began.elapsed());
        tokio::time::sleep((waited / 4).clamp(Duration::from_millis(10), Duration::from_secs(1))).await;
        // The node may have come back under another address.
        let _ = cluster.look_again().await;
        waited < cluster.lease() + TIMEOUT
    }
}

fn unreachable(node: &Id) -> Error {
    Error::unavailable(format!(
        "the node {node} cannot be reached from this one: try again, and see `aenv node list`"
    ))
}

fn unanswered(node: &Id, cause: &str) -> Error {
    Error::unavailable(format!(
        "the node {node} did not answer ({cause}), and may have done what was asked: try again"
    ))
}
