//! What this node knows of all nodes.
//!
//! If each node read every heartbeat, the catalog's work would grow with the square of their number. So the nodes form a
//! ring in the order of their IDs. At each heartbeat a node reads a **window** of those that follow it, which it thereby
//! watches, and another window that moves around the ring. A small cluster fits in the first.

use std::collections::HashMap;
use std::time::Duration;

use aenv_catalog::Heartbeat;
use aenv_types::NodeId;

use crate::Report;
use crate::peer::Peer;

pub(crate) const WINDOW: u32 = 16;

/// The nodes that a read has looked for.
pub(crate) enum Scope<'a> {
    All,
    These(&'a [NodeId]),
    /// A window of the ring that begins after this ID.
    After(&'a NodeId),
}

#[derive(Default)]
pub(crate) struct View {
    /// Every node, including this one.
    pub(crate) peers: HashMap<NodeId, Peer>,
    /// How long this node has been able to reach the catalog, counted in its own heartbeats.
    pub(crate) now: Duration,
}

impl View {
    /// Returns the nodes that have left.
    pub(crate) fn update(&mut self, scope: &Scope<'_>, heartbeats: Vec<Heartbeat<Report>>) -> Vec<Peer> {
        let last = heartbeats.get(WINDOW as usize - 1).map(|last| &last.node);
        let is_in_scope = |node: &NodeId| match (scope, last) {
            (Scope::These(nodes), _) => nodes.contains(node),
            (Scope::After(after), Some(last)) => (node <= *after, node) <= (last <= *after, last),
            _ => true,
        };
        let mut before: HashMap<_, _> = self.peers.extract_if(|node, _| is_in_scope(node)).collect();
        for Heartbeat { node, count, report } in heartbeats {
            let peer = match (before.remove(&node), report) {
                (Some(known), _) if known.count == count => {
                    Peer { silence: self.now - known.heard_at, ..known }
                }
                (known, Some(report)) => {
                    Peer { heard_at: self.now, ..Peer::new(report, count, known.map(|it| it.link)) }
                }
                (_, None) => continue,
            };
            self.peers.insert(node, peer);
        }
        before.into_values().collect()
    }

    /// After an outage of the catalog, every node gets a whole lease again.
    pub(crate) fn forgive(&mut self) {
        for peer in self.peers.values_mut() {
            (peer.heard_at, peer.silence) = (self.now, Duration::ZERO);
        }
    }

    /// The nodes whose lease has lapsed, each with the number of its last heartbeat.
    pub(crate) fn overdue(&self) -> Vec<(NodeId, i64)> {
        let overdue = self.peers.iter().filter(|(_, peer)| peer.silence >= peer.report.profile.lease);
        overdue.map(|(id, peer)| (id.clone(), peer.count)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::tests::nodes;

    #[test]
    fn a_window_judges_only_the_nodes_that_it_covers() {
        let mut view = View { peers: nodes(100, |_, _| ()), now: Duration::from_secs(30) };
        let mut ring = Vec::from_iter(view.peers.keys().cloned());
        ring.sort();
        // The window wraps around. One of its nodes has left, and one is silent.
        let window = (95..112).filter(|at| *at != 101).map(|at| {
            let node = ring[at % 100].clone();
            Heartbeat {
                count: i64::from(at != 97),
                report: Some(Report::clone(&view.peers[&node].report)),
                node,
            }
        });
        let window = window.collect();
        assert_eq!(view.update(&Scope::After(&ring[94]), window).len(), 1);
        assert!(view.peers.len() == 99 && !view.peers.contains_key(&ring[1]));
        assert_eq!(view.overdue(), [(ring[97].clone(), 0)]);
        view.forgive();
        assert_eq!(view.overdue(), []);
    }
}
