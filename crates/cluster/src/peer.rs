//! What this node knows about one node of the cluster.

use std::sync::Arc;
use std::time::Duration;

use aenv_types::NodeId;

use crate::Report;
use crate::link::Link;

pub(crate) const BEATS_IN_A_LEASE: u32 = 10;
/// A node that has missed this many heartbeats gets no new work.
const MAX_MISSED_BEATS: u32 = 3;

pub struct Member {
    pub id: NodeId,
    pub report: Arc<Report>,
    /// Whether the node has missed heartbeats, or a request to it has failed since its last one.
    pub is_silent: bool,
}

pub(crate) struct Peer {
    pub(crate) report: Arc<Report>,
    pub(crate) link: Arc<Link>,
    /// How many starts this node has sent to the peer since its last report.
    pub(crate) sent: u64,
    pub(crate) is_unreachable: bool,
    /// The number of its last heartbeat.
    pub(crate) count: i64,
    /// When this node first read that, by [`View::now`](crate::view::View::now).
    pub(crate) heard_at: Duration,
    /// For how long it is known to have sent none since.
    pub(crate) silence: Duration,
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
        let report = Arc::new(report);
        Self {
            report,
            link,
            sent: 0,
            is_unreachable: false,
            count,
            heard_at: Duration::ZERO,
            silence: Duration::ZERO,
        }
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.is_unreachable || self.silence >= self.report.profile.lease / BEATS_IN_A_LEASE * MAX_MISSED_BEATS
    }
}
