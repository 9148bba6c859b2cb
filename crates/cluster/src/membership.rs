//! Heartbeats, and the expulsion of nodes that have none.
//!
//! Silence counts only while the listener itself reaches the catalog, so an outage of the catalog expels nobody.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, Heartbeat, Result, Standing};
use aenv_types::Id;

use crate::link::Link;
use crate::{Cluster, Report, lock};

const BEATS_IN_A_LEASE: u32 = 10;
/// A node that has missed this many gets no new work.
const LATE_AFTER: u32 = 3;
/// However many callers ask.
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

pub struct Member {
    pub id: Id,
    pub report: Arc<Report>,
    /// It has missed heartbeats, or could not be reached since its last.
    pub is_silent: bool,
}

pub(crate) struct Peer {
    pub(crate) report: Arc<Report>,
    pub(crate) link: Arc<Link>,
    /// The starts that this node has sent it since its report.
    pub(crate) sent: u64,
    pub(crate) is_unreachable: bool,
    count: i64,
    silence: Duration,
}

impl Peer {
    pub(crate) fn new(report: Report, count: i64, link: Option<Arc<Link>>) -> Self {
        let address = &report.profile.address;
        let link = match link {
            Some(link) if link.address == *address => link,
            outdated => {
                outdated.into_iter().for_each(Link::close);
                Link::to(address)
            }
        };
        Self {
            report: Arc::new(report),
            link,
            sent: 0,
            is_unreachable: false,
            count,
            silence: Duration::ZERO,
        }
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.is_unreachable || self.silence >= self.report.profile.lease / BEATS_IN_A_LEASE * LATE_AFTER
    }
}

/// Keeps an earlier server's lease, and so its VMs, for a server that cannot join yet. It is sent no new work meanwhile.
pub async fn hold_place(catalog: Catalog) -> Option<()> {
    let own = catalog.heartbeats::<Report>().await.ok()?.into_iter().find(|it| it.node == *catalog.node())?;
    let report = Report { is_open: false, ..own.report? };
    loop {
        let _ = catalog.prolong(&report).await;
        tokio::time::sleep(report.profile.lease / BEATS_IN_A_LEASE).await;
    }
}

impl Cluster {
    /// Returns only if another server has started with this node's ID.
    pub async fn keep_beating(self: Arc<Self>) {
        let (interval, mut was_cut_off) = (self.lease() / BEATS_IN_A_LEASE, false);
        loop {
            tokio::time::sleep(interval).await;
            match self.take_round(interval).await {
                Ok(Standing::Replaced) => return,
                Ok(_) if std::mem::take(&mut was_cut_off) => {
                    tracing::info!("the catalog answers again");
                    self.upheaval.notify_one();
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

    /// Returns when what this node owns may have changed behind its back.
    pub async fn upheaval(&self) {
        self.upheaval.notified().await;
    }

    /// From now on it takes work, and the place of nodes that die.
    pub async fn open(&self) -> Result<()> {
        self.is_open.store(true, Relaxed);
        self.announce().await
    }

    /// A heartbeat out of turn, for news.
    pub async fn announce(&self) -> Result<()> {
        self.beat().await.and(self.read_peers().await)
    }

    pub fn members(&self) -> Vec<Member> {
        let member = |(id, peer): (&Id, &Peer)| Member {
            id: id.clone(),
            report: peer.report.clone(),
            is_silent: peer.is_silent(),
        };
        lock(&self.peers).iter().map(member).collect()
    }

    /// As they were no earlier than a moment before this call.
    pub async fn look_again(&self) -> Result<()> {
        let mut looked = self.looked.lock().await;
        if looked.is_none_or(|when| when.elapsed() > BETWEEN_LOOKS) {
            let outcome = self.read_peers().await;
            *looked = Some(Instant::now());
            return outcome;
        }
        Ok(())
    }

    /// Whether `node` is a member, though maybe a silent one.
    pub fn has(&self, node: &Id) -> bool {
        lock(&self.peers).contains_key(node)
    }

    pub(crate) fn report(&self) -> Report {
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
            self.upheaval.notify_one();
        }
        before.into_values().for_each(|gone| gone.link.close());
        Ok(())
    }

    async fn beat(&self) -> Result<Standing> {
        let standing = self.catalog.beat(&self.report()).await?;
        if standing == Standing::Readmitted {
            tracing::warn!("the cluster took this node for dead, and its running sandboxes for lost");
            self.upheaval.notify_one();
        }
        Ok(standing)
    }

    async fn take_round(&self, interval: Duration) -> Result<Standing> {
        let standing = self.beat().await?;
        lock(&self.peers).values_mut().for_each(|peer| peer.silence += interval);
        self.read_peers().await?;
        for (node, count) in self.overdue() {
            if self.catalog.inherit(&node, count).await? {
                tracing::warn!("the node {node} has been silent for its whole lease, and is taken for dead");
                self.upheaval.notify_one();
            }
        }
        Ok(standing)
    }

    /// With the heartbeat that each has stopped at.
    fn overdue(&self) -> Vec<(Id, i64)> {
        let (peers, can_inherit) = (lock(&self.peers), self.is_open.load(Relaxed));
        let overdue =
            peers.iter().filter(|(_, peer)| can_inherit && peer.silence >= peer.report.profile.lease);
        overdue.map(|(id, peer)| (id.clone(), peer.count)).collect()
    }
}
