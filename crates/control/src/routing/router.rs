//! Choosing the node for a request, forwarding it there, and trying again when the choice was wrong.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::KeyHolder;
use aenv_cluster::{Cluster, Found, Hop, Need, PEER_HEADER, Undelivered};
use aenv_machine::Machines;
use aenv_sandbox::Sandboxes;
use aenv_sync::lock;
use aenv_types::{ManifestId, NodeId, Sandbox, SandboxId};
use axum::Extension;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::CONNECTION;
use axum::http::{Extensions, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};

use super::forward::{Call, Reply, Scheme, end_hop, readdress, to_successor};
use super::withheld::Withheld;
use crate::{Error, Result};

/// Once this many nodes have declined to start a sandbox, the next keeps it and waits for room.
pub(crate) const MAX_DECLINES: u8 = 3;
const MAX_HOPS: u8 = 8;
/// Placement does without a manifest that the store takes longer to return.
const MANIFEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a request is retried beyond a node's lease. By then a dead node's sandboxes have a new owner.
pub(crate) const RETRY_TIMEOUT: Duration = Duration::from_secs(15);
/// Marks a response that the node which sends it got from yet another.
const PASSED_ON_HEADER: &str = "aenv-passed-on";
/// Marks the response of a draining node that has done nothing with the request.
const DECLINED_HEADER: &str = "aenv-declined";

pub struct Router {
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) machines: Arc<Machines>,
    pub(crate) sandboxes: Sandboxes,
    pub(crate) local_socket: PathBuf,
}

/// Marks a response that comes from another node.
#[derive(Clone, Copy)]
pub(crate) struct PassedOn {
    /// Whether the node that was asked forwarded the request again.
    pub(crate) by_detour: bool,
}

/// Asks for the [`DECLINED_HEADER`]. The header alone would not do, because a guest can send any.
#[derive(Clone, Copy)]
struct Declined;

impl Router {
    /// Whether a reload has replaced this process.
    pub fn is_replaced(&self) -> bool {
        self.sandboxes.is_retired()
    }

    pub async fn to_successor(&self, request: Request) -> Result<Response> {
        to_successor(&self.local_socket, request).await
    }

    /// Runs `serve` on a request. If the request says that it comes from a node, this checks the proof, gives the
    /// request its [`Hop`], and signs the response.
    pub async fn accept<F: Future<Output = Response>>(
        &self,
        mut request: Request,
        serve: impl FnOnce(Request) -> F,
    ) -> Result<Response> {
        let (Some(cluster), true) = (&self.cluster, request.headers().contains_key(PEER_HEADER)) else {
            return Ok(serve(request).await);
        };
        let (hop, receipt) = cluster.unseal(&mut request).ok_or(Error::NotAPeer)?;
        Scheme::set(request.extensions_mut(), hop.is_https);
        request.extensions_mut().insert(hop);
        let mut response = serve(request).await;
        for (header, is_set) in [
            (PASSED_ON_HEADER, response.extensions().get::<PassedOn>().is_some()),
            (DECLINED_HEADER, response.extensions().get::<Declined>().is_some()),
        ] {
            match is_set {
                true => response.headers_mut().insert(header, HeaderValue::from_static("true")),
                false => response.headers_mut().remove(header),
            };
        }
        receipt.sign(response.headers_mut());
        Ok(response)
    }

    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_deref()
    }

    /// Returns `node` unless it is this one.
    pub(crate) fn if_remote(&self, node: Option<NodeId>) -> Option<NodeId> {
        node.filter(|node| self.cluster().is_some_and(|cluster| node != cluster.id()))
    }

    /// `holder` is whose key the request has, if it needs one.
    pub(crate) fn route(&self, request: &Extensions, holder: Option<KeyHolder>) -> Route<'_> {
        let first = Hop { is_https: Scheme::is_https(request), ..Hop::default() };
        let mut hop = Hop { holder, ..request.get().cloned().unwrap_or(first) };
        Route { router: self, found: hop.found.take().into(), hop, began: Instant::now() }
    }
}

/// One request's search for its node. Where a method returns an optional node, `None` means this node.
pub(crate) struct Route<'a> {
    router: &'a Router,
    /// How the request arrived here.
    hop: Hop,
    /// What the last node has read, or what this one has read for the next.
    found: Mutex<Option<Found>>,
    began: Instant,
}

impl Route<'_> {
    pub(crate) fn has_peers(&self) -> bool {
        self.router.cluster().is_some()
    }

    pub(crate) fn was_forwarded(&self) -> bool {
        self.hop.count > 0
    }

    /// Gives it only once, because an attempt that fails may have failed over its being out of date.
    pub(crate) fn take_found(&self) -> Option<Found> {
        lock(&self.found).take()
    }

    /// Sends `found` along with the next request.
    pub(crate) fn pass_on(&self, found: Option<Found>) {
        *lock(&self.found) = found.filter(Found::fits);
    }

    /// Chooses the node for something that is about to start. If no node can take it, it stays here, and fails here
    /// with the reason.
    pub(crate) fn place(&self, need: Need) -> Option<NodeId> {
        let cluster = self.router.cluster()?;
        let node = &self.router.machines;
        let has_room = node.free_slots() > 0;
        let can_restore = need.platform.as_ref().is_none_or(|platform| node.platform().can_restore(platform));
        if (self.was_forwarded() && has_room && can_restore) || self.hop.count >= MAX_DECLINES {
            return None;
        }
        let excluded = (!has_room).then(|| cluster.id().clone());
        self.router.if_remote(cluster.place(&Need { excluded, ..need }))
    }

    /// Chooses the sandbox's owner. One that has no owner is placed, if the request may wake it.
    pub(crate) async fn node_for(&self, sandbox: &Sandbox, may_wake: bool) -> Option<NodeId> {
        match &sandbox.node {
            None if may_wake && self.has_peers() => {
                self.place(need_for(&self.router.machines, &sandbox.snapshot).await)
            }
            owner => self.router.if_remote(owner.clone()),
        }
    }

    /// Repeats `attempt` for as long as it is misrouted. After a reload, such a call goes to the successor instead.
    pub(crate) async fn retry<T, F: Future<Output = Result<Reply<T>>>>(
        &self,
        call: &Call,
        attempt: impl Fn() -> F,
    ) -> Result<Reply<T>> {
        loop {
            let error = match attempt().await {
                Err(error) if error.is_misrouted() => error,
                outcome => return outcome,
            };
            if self.router.is_replaced() {
                let mut request = call.clone().map(Body::from);
                request.extensions_mut().get_or_insert_default::<Hop>().holder = self.hop.holder.clone();
                return self.router.to_successor(request).await.map(Reply::Answered);
            }
            if !self.back_off().await {
                return Err(error);
            }
        }
    }

    pub(crate) async fn forward<T>(&self, node: &NodeId, call: &Call) -> Result<Reply<T>> {
        if let Some(response) = self.decline() {
            return Ok(Reply::Answered(response));
        }
        let mut request = call.clone().map(Body::from);
        end_hop(request.headers_mut());
        let mut response =
            self.exchange(node, None, request).await?.ok_or_else(|| Error::unreachable(node))?;
        end_hop(response.headers_mut());
        Ok(Reply::Answered(response))
    }

    /// For a request whose body streams. Gives it back if the node cannot be reached, or declines it. `guest` is the
    /// sandbox and the port that it is for, if any.
    pub(crate) async fn send(
        &self,
        node: &NodeId,
        guest: Option<(SandboxId, u16)>,
        mut request: Request,
    ) -> Result<std::result::Result<Response, Box<Request>>> {
        if let Some(response) = self.decline() {
            return Ok(Ok(response));
        }
        end_hop(request.headers_mut());
        let (withheld, request) = Withheld::new(request);
        let Some(mut response) = self.exchange(node, guest, request).await? else {
            let request =
                withheld.take_back().ok_or_else(|| Error::unanswered(node, "it has read the body"))?;
            return Ok(Err(request.into()));
        };
        // A node that wants no body closes the connection. To send it one could reset that, and lose the response.
        if response.headers().get(CONNECTION).is_none_or(|value| value != "close") {
            withheld.release();
        }
        end_hop(response.headers_mut());
        Ok(Ok(response))
    }

    /// A draining node is about to stop, which would break off whatever it relays. So it forwards no request that the
    /// last node can send elsewhere itself.
    fn decline(&self) -> Option<Response> {
        let response = || (StatusCode::MISDIRECTED_REQUEST, Extension(Declined)).into_response();
        (self.hop.may_decline && self.router.machines.is_draining()).then(response)
    }

    /// Returns `None` if the request has had no effect, because the node cannot be reached or declines it.
    async fn exchange(
        &self,
        node: &NodeId,
        guest: Option<(SandboxId, u16)>,
        mut request: Request,
    ) -> Result<Option<Response>> {
        let Some(cluster) = self.router.cluster() else { return Ok(None) };
        if self.hop.count >= MAX_HOPS {
            return Err(Error::unavailable("the sandbox keeps moving between nodes: try again"));
        }
        readdress(&mut request);
        let (count, found) = (self.hop.count + 1, self.take_found());
        let hop = Hop { count, guest, found, may_decline: true, ..self.hop.clone() };
        match cluster.send(node, &hop, request).await {
            Ok(response) if response.headers().contains_key(DECLINED_HEADER) => {
                // Its last heartbeat may not say that it drains, and the next attempt must not choose it again.
                cluster.mark_unreachable(node);
                Ok(None)
            }
            Ok(mut response) => {
                let by_detour = response.headers_mut().remove(PASSED_ON_HEADER).is_some();
                response.extensions_mut().insert(PassedOn { by_detour });
                Ok(Some(response))
            }
            Err(Undelivered::Unsent) => Ok(None),
            Err(Undelivered::Unanswered(cause)) => Err(Error::unanswered(node, &cause)),
        }
    }

    /// Waits before the next attempt. Returns false if there should be none.
    pub(crate) async fn back_off(&self) -> bool {
        let Some(cluster) = self.router.cluster() else { return false };
        let waited = self.began.elapsed();
        tokio::time::sleep((waited / 4).clamp(Duration::from_millis(10), Duration::from_secs(1))).await;
        // The node may have come back under another address.
        let _ = cluster.refresh().await;
        waited < cluster.lease() + RETRY_TIMEOUT
    }
}

/// What a node needs in order to restore `manifest`.
pub(crate) async fn need_for(machines: &Machines, manifest: &ManifestId) -> Need {
    match tokio::time::timeout(MANIFEST_TIMEOUT, machines.manifest(manifest)).await {
        Ok(Ok(snapshot)) => Need::of(&snapshot),
        _ => Need::default(),
    }
}
