//! Where a sandbox should start: on the best of a few nodes, drawn at random.
//!
//! If it were the best of all nodes, every node would pick the same one until that one's next heartbeat.

use std::collections::HashMap;

use aenv_types::{Id, LayerId, NodeId, Platform, START_BYTES, Snapshot};

use crate::peer::Peer;

const SAMPLE: usize = 3;
/// The sample is drawn from this many nodes, so that a start costs no more in a large cluster.
const CANDIDATES: usize = 16;
/// In a large cluster many nodes act on the same old report. So a node counts each start that it has sent as one for
/// every so many nodes, or together they would flood whichever looked best.
const NODES_PER_COUNT: usize = 16;
/// About this many nodes at most look beyond their sample for one that has the layers, for the same reason.
const MAX_SEEKERS: usize = 128;
/// Having all of a snapshot's layers in its cache makes up for this much less free memory on a node.
const WORTH_OF_A_CACHE: u64 = 8 * START_BYTES;

/// What a start needs from its node.
#[derive(Default)]
pub struct Need {
    /// The platform of the memory that is to be restored.
    pub platform: Option<Platform>,
    /// In the order of [`Snapshot::layers`].
    pub layers: Vec<LayerId>,
    /// The node to take as long as it has room.
    pub preferred: Option<NodeId>,
    /// A node that is known to have no room, or that the sandbox must leave.
    pub excluded: Option<NodeId>,
}

impl Need {
    pub fn preferring(node: Option<NodeId>) -> Self {
        Self { preferred: node, ..Self::default() }
    }

    pub fn of(snapshot: &Snapshot) -> Self {
        let platform = snapshot.memory.as_ref().map(|memory| memory.platform.clone());
        Self { platform, layers: snapshot.layers(), ..Self::default() }
    }
}

/// Rendezvous hashing: a node that comes or goes changes the home of only its own share of the keys.
pub(crate) fn home_of(peers: &HashMap<NodeId, Peer>, key: &Id) -> Option<NodeId> {
    let serving = peers.iter().filter(|(_, peer)| peer.report.is_open && !peer.is_silent()).map(|(id, _)| id);
    serving.max_by_key(|node| Id::derived(&[node.as_str().as_bytes(), key.as_str().as_bytes()])).cloned()
}

pub(crate) fn choose(
    peers: &mut HashMap<NodeId, Peer>,
    need: &Need,
    random: &mut fastrand::Rng,
) -> Option<NodeId> {
    let fits = |(id, peer): &(&NodeId, &Peer)| {
        let runs_it =
            need.platform.as_ref().is_none_or(|platform| peer.report.profile.platform.can_restore(platform));
        let is_willing = peer.report.is_open && !peer.report.load.is_draining && !peer.is_silent();
        runs_it && is_willing && Some(*id) != need.excluded.as_ref()
    };
    let has_room = |peer: &Peer| room(peer, 1) >= START_BYTES.into();
    let preferred = need.preferred.as_ref().and_then(|node| peers.get_key_value(node));
    let preferred = preferred.filter(|node| fits(node) && has_room(node.1));

    // A hash map's order is random, so its entries from any point on are a random sample.
    let start = random.usize(..peers.len().max(1));
    let shuffled = || peers.iter().skip(start).chain(peers.iter().take(start));
    let marks: Vec<_> = need.layers.iter().map(aenv_types::mark).collect();
    // In a large cluster a sample would seldom hold one of the few that have the topmost layer.
    let with_top = marks
        .last()
        .filter(|_| random.usize(..peers.len().max(1)) < MAX_SEEKERS)
        .and_then(|top| shuffled().find(|node| node.1.report.load.layers.has(*top) && fits(node)));
    let sample = random.choose_multiple(shuffled().filter(fits).take(CANDIDATES), SAMPLE);
    let weight = (peers.len() / NODES_PER_COUNT).max(1) as u64;
    let merit = |(_, peer): &(&NodeId, &Peer)| {
        let cached = marks.iter().filter(|mark| peer.report.load.layers.has(**mark)).count() as u64;
        (
            has_room(peer),
            room(peer, weight) + i128::from(WORTH_OF_A_CACHE * cached / marks.len().max(1) as u64),
        )
    };
    let chosen = preferred.or_else(|| sample.into_iter().chain(with_top).max_by_key(merit))?.0.clone();
    peers.get_mut(&chosen)?.sent += 1;
    Some(chosen)
}

/// Each start that this node has sent counts `weight` times.
fn room(peer: &Peer, weight: u64) -> i128 {
    i128::from(peer.report.load.free_bytes) - i128::from(peer.sent * weight * START_BYTES)
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::Duration;

    use aenv_types::Memory;

    use super::*;
    use crate::{Address, Profile, Report};
    use aenv_types::{Load, RecentLayers};

    fn platform(vmm: &str) -> Platform {
        Platform { vmm: vmm.into(), cpu: "any".into(), features: Default::default() }
    }

    /// Nodes named by their numbers, each with room for 100 starts unless `adjust` says otherwise.
    pub(crate) fn nodes(count: usize, adjust: impl Fn(usize, &mut Report)) -> HashMap<NodeId, Peer> {
        let node = |number: usize| {
            let profile = Profile {
                name: String::new(),
                version: String::new(),
                address: Address { authority: String::new(), certificate: None },
                platform: platform("usual"),
                lease: Duration::from_secs(30),
                key_hash: Id::random(),
            };
            let load = Load { free_bytes: 100 * START_BYTES, ..Load::default() };
            let mut report = Report { profile, load, is_open: true };
            adjust(number, &mut report);
            (number.to_string().try_into().unwrap(), Peer::new(report, 0, None))
        };
        (0..count).map(node).collect()
    }

    fn tally(mut nodes: HashMap<NodeId, Peer>, need: &Need, starts: usize) -> Vec<usize> {
        let (mut counts, mut random) = (vec![0; nodes.len()], fastrand::Rng::with_seed(1));
        let chosen = (0..starts).filter_map(|_| choose(&mut nodes, need, &mut random));
        chosen.for_each(|node| counts[node.as_str().parse::<usize>().unwrap()] += 1);
        counts
    }

    #[test]
    fn a_burst_between_two_reports_levels_free_memory() {
        let fuller = |number, report: &mut Report| report.load.free_bytes -= number as u64 * 10 * START_BYTES;
        assert_eq!(tally(nodes(3, fuller), &Need::default(), 60), [30, 20, 10]);
    }

    #[test]
    fn only_a_node_that_can_and_will_run_it_is_chosen() {
        let memory = Memory {
            layers: vec![],
            state: Id::random(),
            platform: platform("usual"),
            modules: None,
            modules_at: None,
            is_synced: false,
            disk_before_start: None,
            disk_rate: None,
        };
        let (snapshot, full) =
            (Snapshot { memory: Some(memory), ..Snapshot::default() }, "3".to_owned().try_into().unwrap());
        let unfit = |number, report: &mut Report| match number {
            0 => report.profile.platform = platform("other"),
            1 => report.load.is_draining = true,
            2 => report.is_open = false,
            _ => {}
        };
        let need = &Need { excluded: Some(full), ..Need::of(&snapshot) };
        assert_eq!(tally(nodes(5, unfit), need, 9), [0, 0, 0, 0, 9]);
        assert_eq!(tally(nodes(4, unfit), need, 9), [0; 4]);
        assert_eq!(tally(nodes(3, unfit), &Need::default(), 9), [9, 0, 0], "a disk alone runs anywhere");
    }

    #[test]
    fn one_cache_among_many_nodes_draws_some_starts_but_not_all() {
        let snapshot = Snapshot { disk: vec![LayerId::random(), LayerId::random()], ..Snapshot::default() };
        let mut recent = RecentLayers::default();
        recent.add(&snapshot);
        let cached = |number, report: &mut Report| {
            if number == 7 {
                report.load.layers = recent.sketch();
            }
        };
        let need = &Need::of(&snapshot);
        assert_eq!(tally(nodes(20, cached), need, 8)[7], 8);
        assert!(tally(nodes(20, cached), need, 40)[7] <= 14);
        assert_eq!(tally(nodes(128, cached), need, 1)[7], 1);
        assert!(tally(nodes(128, cached), need, 40)[7] <= 4, "127 other nodes may be doing the same");
    }

    #[test]
    fn the_preferred_node_is_taken_until_it_is_full() {
        let preferred = "0".to_owned().try_into().unwrap();
        assert_eq!(tally(nodes(2, |_, _| ()), &Need::preferring(Some(preferred)), 130), [100, 30]);
    }
}
