//! This node's membership: its heartbeats, its view of the other nodes, and the expulsion of those that fall silent.
//!
//! A node counts a peer's missed heartbeats only while it can reach the catalog itself, so an outage of the catalog
//! expels nobody.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, MembershipStatus, Result};
use aenv_store::SEGMENT;
use aenv_sync::lock;
use aenv_types::{Id, LayerId, Load, NodeId};
use axum::body::{Body, Bytes};
use hyper::{Request, Response};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::peer::{BEATS_IN_A_LEASE, Peer};
use crate::view::{Scope, View, WINDOW};
use crate::{Hop, Member, Need, Profile, Receipt, Report, Undelivered, key_hash, placement, seal};

/// The shortest time between two refreshes, however many callers ask for one.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
/// After this a reader of a layer asks the store itself.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
pub const LAYERS_PATH: &str = "/aenv/peer/layers";

pub struct Cluster {
    catalog: Catalog,
    profile: Profile,
    load: Box<dyn Fn() -> Load + Send + Sync>,
    is_open: AtomicBool,
    /// A value from the catalog, with which nodes prove to each other that they belong to the cluster.
    secret: String,
    view: Mutex<View>,
    refreshed_at: tokio::sync::Mutex<Option<Instant>>,
    ownership_changed: Notify,
    /// The requests to other nodes, each until its response or its upgraded connection has ended.
    requests: TaskTracker,
}

/// Renews the lease of this node's previous process, so that its VMs survive while the new one is still starting.
/// The node gets no new work meanwhile.
pub async fn hold_place(catalog: Catalog) -> Option<()> {
    let own = catalog.heartbeats_of::<Report>(std::slice::from_ref(catalog.node())).await.ok()?.pop()?;
    let report = Report { is_open: false, ..own.report? };
    loop {
        let _ = catalog.prolong(&report).await;
        tokio::time::sleep(report.profile.lease / BEATS_IN_A_LEASE).await;
    }
}

impl Cluster {
    pub async fn join(
        catalog: Catalog,
        profile: Profile,
        load: impl Fn() -> Load + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let secret = catalog.agree_on("secret", &aenv_types::random_hex(32)).await?;
        let cluster = Self {
            catalog,
            profile,
            load: Box::new(load),
            is_open: AtomicBool::new(false),
            secret,
            view: Mutex::default(),
            refreshed_at: Default::default(),
            ownership_changed: Notify::new(),
            requests: TaskTracker::new(),
        };
        cluster.catalog.join(&cluster.report()).await?;
        cluster.read_peers().await?;
        Ok(Arc::new(cluster))
    }

    /// This node's ID.
    pub fn id(&self) -> &NodeId {
        self.catalog.node()
    }

    pub fn lease(&self) -> Duration {
        self.profile.lease
    }

    /// Whether any node has `secret` as its own key. Nodes' keys differ while the operator is changing it.
    pub fn knows_key(&self, secret: &str) -> bool {
        let hash = key_hash(secret);
        lock(&self.view).peers.values().any(|peer| peer.report.profile.key_hash == hash)
    }

    /// Suggests a node for a start. That node may still decline it.
    pub fn place(&self, need: &Need) -> Option<NodeId> {
        placement::choose(&mut lock(&self.view).peers, need, &mut fastrand::Rng::new())
    }

    /// The node that every node picks for `key`.
    pub fn home_of(&self, key: &[&[u8]]) -> Option<NodeId> {
        placement::home_of(&lock(&self.view).peers, &Id::derived(key))
    }

    /// Checks that `request` comes from a node, removes the proof from it, and returns what that node says about it.
    pub fn unseal<B>(&self, request: &mut Request<B>) -> Option<(Hop, Receipt)> {
        seal::unseal(&self.secret, self.id(), request)
    }

    pub async fn send(
        &self,
        to: &NodeId,
        hop: &Hop,
        mut request: Request<Body>,
    ) -> std::result::Result<Response<Body>, Undelivered> {
        let link = || lock(&self.view).peers.get(to).map(|peer| peer.link.clone());
        if link().is_none() {
            let _ = self.read(Scope::These(std::slice::from_ref(to))).await;
        }
        let link = link().ok_or(Undelivered::Unsent)?;
        let receipt = seal::seal(&self.secret, to, hop, &mut request);
        let _open = self.requests.token();
        link.send(request, &receipt, &self.requests).await.inspect_err(|_| self.mark_unreachable(to))
    }

    pub fn has_open_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub async fn until_no_open_requests(&self) {
        self.requests.close();
        self.requests.wait().await;
    }

    /// Calls one of the routes that only nodes may call. Returns the body if it succeeds.
    pub async fn get(&self, from: &NodeId, target: &str) -> Option<Body> {
        let request = Request::get(target).body(Body::empty()).ok()?;
        let response = self.send(from, &Hop::default(), request).await.ok()?;
        response.status().is_success().then(|| response.into_body())
    }

    /// Reads `range`, which lies within one segment, from its home. Returns `None` if that is this node, or fails.
    ///
    /// Each segment of a layer has a home node, which fetches it from the store for the others. So a burst on one image
    /// costs the store what one node would, and a large layer's traffic is spread over many.
    pub async fn read_layer(&self, layer: &LayerId, range: Range<u64>) -> Option<Bytes> {
        let segment = (range.start / SEGMENT).to_le_bytes();
        let home = self.home_of(&[layer.as_str().as_bytes(), &segment]).filter(|home| home != self.id())?;
        let path = format!("{LAYERS_PATH}/{layer}/{}/{}", range.start, range.end);
        let limit = usize::try_from(2 * SEGMENT).ok()?;
        let reading = async { axum::body::to_bytes(self.get(&home, &path).await?, limit).await.ok() };
        timeout(READ_TIMEOUT, reading).await.inspect_err(|_| self.mark_unreachable(&home)).ok()?
    }

    /// The node then gets no new work until its next heartbeat.
    pub fn mark_unreachable(&self, node: &NodeId) {
        lock(&self.view).peers.entry(node.clone()).and_modify(|peer| peer.is_unreachable = true);
    }

    /// Returns only if another server has started with this node's ID.
    pub async fn keep_beating(self: Arc<Self>) {
        let interval = self.lease() / BEATS_IN_A_LEASE;
        let expel = async {
            loop {
                tokio::time::sleep(interval).await;
                let _ = self.expel_overdue().await;
            }
        };
        tokio::select! {
            () = self.beat_every(interval) => {}
            () = expel => {}
        }
    }

    async fn beat_every(&self, interval: Duration) {
        let (mut was_cut_off, mut cursor) = (false, None);
        loop {
            tokio::time::sleep(interval).await;
            match self.tick(interval, &mut cursor).await {
                Ok(MembershipStatus::Replaced) => return,
                Ok(_) if std::mem::take(&mut was_cut_off) => {
                    tracing::info!("the catalog answers again");
                    self.ownership_changed.notify_one();
                }
                Ok(_) => {}
                Err(error) => {
                    if !std::mem::replace(&mut was_cut_off, true) {
                        tracing::warn!("running sandboxes answer, but none can start or change: {error}");
                    }
                    lock(&self.view).forgive();
                }
            }
        }
    }

    /// Returns when this node may have gained or lost sandboxes or builds without doing anything itself.
    pub async fn ownership_changed(&self) {
        self.ownership_changed.notified().await;
    }

    /// From now on this node takes new work, and takes over from nodes that die.
    pub async fn open(&self) -> Result<()> {
        self.is_open.store(true, Relaxed);
        self.announce().await
    }

    /// Sends a heartbeat now, so that the other nodes learn of a change at once.
    pub async fn announce(&self) -> Result<()> {
        self.beat().await.and(self.read_peers().await)
    }

    pub fn members(&self) -> Vec<Member> {
        let member = |(id, peer): (&NodeId, &Peer)| Member {
            id: id.clone(),
            report: peer.report.clone(),
            is_silent: peer.is_silent(),
        };
        lock(&self.view).peers.iter().map(member).collect()
    }

    /// Reads the heartbeats of the nodes that could not be reached, unless that was done a moment ago.
    pub async fn refresh(&self) -> Result<()> {
        let mut refreshed_at = self.refreshed_at.lock().await;
        if refreshed_at.is_none_or(|when| when.elapsed() > REFRESH_INTERVAL) {
            let unreachable = |(id, peer): (&NodeId, &Peer)| peer.is_unreachable.then(|| id.clone());
            let nodes = Vec::from_iter(lock(&self.view).peers.iter().filter_map(unreachable));
            let outcome = self.read(Scope::These(&nodes)).await.map(drop);
            *refreshed_at = Some(Instant::now());
            return outcome;
        }
        Ok(())
    }

    fn report(&self) -> Report {
        Report { profile: self.profile.clone(), load: (self.load)(), is_open: self.is_open.load(Relaxed) }
    }

    /// Reads every node's heartbeat, which in a large cluster is too much work to do regularly.
    pub async fn read_peers(&self) -> Result<()> {
        self.read(Scope::All).await.map(drop)
    }

    /// For a window, returns where the next one begins, unless this one has covered all nodes.
    async fn read(&self, scope: Scope<'_>) -> Result<Option<NodeId>> {
        let heartbeats = match scope {
            Scope::All => self.catalog.heartbeats().await?,
            Scope::These(nodes) => self.catalog.heartbeats_of(nodes).await?,
            Scope::After(node) => self.catalog.heartbeats_after(node, WINDOW).await?,
        };
        let next = heartbeats.get(WINDOW as usize - 1).map(|last| last.node.clone());
        let mut view = lock(&self.view);
        for gone in view.update(&scope, heartbeats) {
            // A node that has left may have left builds behind.
            self.ownership_changed.notify_one();
            gone.link.close();
        }
        self.catalog.set_node_count(view.peers.len());
        Ok(next)
    }

    async fn beat(&self) -> Result<MembershipStatus> {
        let status = self.catalog.beat(&self.report()).await?;
        if status == MembershipStatus::Readmitted {
            tracing::warn!("the cluster took this node for dead, and its running sandboxes for lost");
            self.ownership_changed.notify_one();
        }
        Ok(status)
    }

    /// `cursor` is where the moving window begins.
    async fn tick(&self, interval: Duration, cursor: &mut Option<NodeId>) -> Result<MembershipStatus> {
        let status = self.beat().await?;
        lock(&self.view).now += interval;
        if let Some(next) = self.read(Scope::After(self.id())).await? {
            *cursor = self.read(Scope::After(cursor.as_ref().unwrap_or(&next))).await?;
        }
        Ok(status)
    }

    /// This is apart from the heartbeats, because it may wait for a connection or for locks.
    async fn expel_overdue(&self) -> Result<()> {
        let overdue = lock(&self.view).overdue();
        for (node, count) in overdue.into_iter().filter(|_| self.is_open.load(Relaxed)) {
            if self.catalog.expel(&node, count).await? {
                tracing::warn!("the node {node} has been silent for its whole lease, and is taken for dead");
                self.ownership_changed.notify_one();
            }
            self.read(Scope::These(&[node])).await?;
        }
        Ok(())
    }
}
