//! This node's membership: its heartbeats, its view of the other nodes, and the expulsion of those that fall silent.
//!
//! A node counts a peer's missed heartbeats only while it can reach the catalog itself, so an outage of the catalog
//! expels nobody.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, Heartbeat, MembershipStatus, Result};
use aenv_store::SEGMENT;
use aenv_sync::lock;
use aenv_types::{Id, LayerId, Load, NodeId};
use axum::body::{Body, Bytes};
use hyper::{Request, Response};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::peer::{BEATS_IN_A_LEASE, Peer};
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
    /// Every node, including this one.
    peers: Mutex<HashMap<NodeId, Peer>>,
    refreshed_at: tokio::sync::Mutex<Option<Instant>>,
    ownership_changed: Notify,
}

/// Renews the lease of this node's previous process, so that its VMs survive while the new one is still starting.
/// The node gets no new work meanwhile.
pub async fn hold_place(catalog: Catalog) -> Option<()> {
    let own = catalog.heartbeats::<Report>().await.ok()?.into_iter().find(|it| it.node == *catalog.node())?;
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
            peers: Mutex::default(),
            refreshed_at: Default::default(),
            ownership_changed: Notify::new(),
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
        lock(&self.peers).values().any(|peer| peer.report.profile.key_hash == hash)
    }

    /// Suggests a node for a start. That node may still decline it.
    pub fn place(&self, need: &Need) -> Option<NodeId> {
        placement::choose(&mut lock(&self.peers), need, &mut fastrand::Rng::new())
    }

    /// The node that every node picks for `key`.
    pub fn home_of(&self, key: &[&[u8]]) -> Option<NodeId> {
        placement::home_of(&lock(&self.peers), &Id::derived(key))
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
        let link = || lock(&self.peers).get(to).map(|peer| peer.link.clone());
        if link().is_none() {
            let _ = self.refresh().await;
        }
        let Some(link) = link() else {
            return Err(Undelivered::Unsent(request.into()));
        };
        let receipt = seal::seal(&self.secret, to, hop, &mut request);
        link.send(request, &receipt).await.inspect_err(|_| self.mark_unreachable(to))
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
    fn mark_unreachable(&self, node: &NodeId) {
        lock(&self.peers).entry(node.clone()).and_modify(|peer| peer.is_unreachable = true);
    }

    /// Returns only if another server has started with this node's ID.
    pub async fn keep_beating(self: Arc<Self>) {
        let interval = self.lease() / BEATS_IN_A_LEASE;
        let mut was_cut_off = false;
        loop {
            tokio::time::sleep(interval).await;
            match self.tick(interval).await {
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
                    lock(&self.peers).values_mut().for_each(|peer| peer.silence = Duration::ZERO);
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
        lock(&self.peers).iter().map(member).collect()
    }

    /// Reads the heartbeats again, unless that was done a moment ago.
    pub async fn refresh(&self) -> Result<()> {
        let mut refreshed_at = self.refreshed_at.lock().await;
        if refreshed_at.is_none_or(|when| when.elapsed() > REFRESH_INTERVAL) {
            let outcome = self.read_peers().await;
            *refreshed_at = Some(Instant::now());
            return outcome;
        }
        Ok(())
    }

    fn report(&self) -> Report {
        Report { profile: self.profile.clone(), load: (self.load)(), is_open: self.is_open.load(Relaxed) }
    }

    pub async fn read_peers(&self) -> Result<()> {
        let heartbeats = self.catalog.heartbeats::<Report>().await?;
        let mut peers = lock(&self.peers);
        let mut before = std::mem::take(&mut *peers);
        for Heartbeat { node, count, report } in heartbeats {
            let peer = match (before.remove(&node), report) {
                (Some(known), _) if known.count == count => known,
                (known, Some(report)) => Peer::new(report, count, known.map(|known| known.link)),
                (_, None) => continue,
            };
            peers.insert(node, peer);
        }
        // A node that has left may have left builds behind.
        if !before.is_empty() {
            self.ownership_changed.notify_one();
        }
        before.into_values().for_each(|gone| gone.link.close());
        Ok(())
    }

    async fn beat(&self) -> Result<MembershipStatus> {
        let status = self.catalog.beat(&self.report()).await?;
        if status == MembershipStatus::Readmitted {
            tracing::warn!("the cluster took this node for dead, and its running sandboxes for lost");
            self.ownership_changed.notify_one();
        }
        Ok(status)
    }

    async fn tick(&self, interval: Duration) -> Result<MembershipStatus> {
        let status = self.beat().await?;
        lock(&self.peers).values_mut().for_each(|peer| peer.silence += interval);
        self.read_peers().await?;
        for (node, count) in self.overdue() {
            if self.is_open.load(Relaxed) && self.catalog.expel(&node, count).await? {
                tracing::warn!("the node {node} has been silent for its whole lease, and is taken for dead");
                self.ownership_changed.notify_one();
            }
        }
        Ok(status)
    }

    /// The nodes whose lease has lapsed, each with the number of its last heartbeat.
    fn overdue(&self) -> Vec<(NodeId, i64)> {
        let peers = lock(&self.peers);
        let overdue = peers.iter().filter(|(_, peer)| peer.silence >= peer.report.profile.lease);
        overdue.map(|(id, peer)| (id.clone(), peer.count)).collect()
    }
}
