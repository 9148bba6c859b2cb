//! Where a sandbox should start: on the best of a few nodes, drawn at random.
//!
//! Were it the best of all, every node would pick the same one until its next report.

use std::collections::HashMap;

use aenv_types::{Id, Platform, Snapshot};

use crate::membership::Peer;
use crate::{Cluster, lock};

/// What a VM is taken to need until it has been measured.
pub const COST_OF_A_START: u64 = 64 << 20;
const SAMPLE: usize = 3;
/// How much less memory a node may have for having all of a snapshot's layers.
const WORTH_OF_A_CACHE: u64 = 8 * COST_OF_A_START;

#[derive(Default)]
pub struct Need {
    /// That of the memory that is to be restored.
    pub platform: Option<Platform>,
    /// As [`Snapshot::layers`] has them.
    pub layers: Vec<Id>,
    /// The node to take as long as it has room.
    pub near: Option<Id>,
    /// One that is known to have none.
    pub not_on: Option<Id>,
}

impl Need {
    pub fn of(snapshot: &Snapshot) -> Self {
        let platform = snapshot.memory.as_ref().map(|memory| memory.platform.clone());
        Self { platform, layers: snapshot.layers(), ..Self::default() }
    }
}

impl Cluster {
    /// Only advice: the node itself has the last word.
    pub fn place(&self, need: &Need) -> Option<Id> {
        choose(&mut lock(&self.peers), need, &mut fastrand::Rng::new())
    }

    /// The node that every node picks for `key`. One that comes or goes changes the home of its own share alone.
    pub fn home_of(&self, key: &[&[u8]]) -> Option<Id> {
        let (peers, key) = (lock(&self.peers), Id::derived(key));
        let serving =
            peers.iter().filter(|(_, peer)| peer.report.is_open && !peer.is_silent()).map(|(id, _)| id);
        serving.max_by_key(|node| Id::derived(&[node.as_str().as_bytes(), key.as_str().as_bytes()])).cloned()
    }
}

fn choose(peers: &mut HashMap<Id, Peer>, need: &Need, random: &mut fastrand::Rng) -> Option<Id> {
    let fits = |(id, peer): &(&Id, &Peer)| {
        let runs_it =
            need.platform.as_ref().is_none_or(|platform| peer.report.profile.platform.can_restore(platform));
        let is_willing = peer.report.is_open && !peer.report.load.is_draining && !peer.is_silent();
        runs_it && is_willing && Some(*id) != need.not_on.as_ref()
    };
    let fitting: Vec<_> = peers.iter().filter(fits).collect();
    let near = fitting
        .iter()
        .find(|(id, peer)| Some(*id) == need.near.as_ref() && room(peer) >= COST_OF_A_START.into());

    let marks: Vec<_> = need.layers.iter().map(crate::sketch::mark).collect();
    // In a large cluster a sample would seldom hold one of the few that have the topmost layer.
    let has_top =
        |(_, peer): &&(&Id, &Peer)| marks.last().is_some_and(|top| peer.report.load.layers.has(*top));
    let mut sample = random.choose_multiple(fitting.iter(), SAMPLE);
    sample.extend(random.choose_multiple(fitting.iter().filter(has_top), 1));
    let merit = |(_, peer): &&(&Id, &Peer)| {
        let cached = marks.iter().filter(|mark| peer.report.load.layers.has(**mark)).count() as u64;
        let room = room(peer);
        (
            room >= COST_OF_A_START.into(),
            room + i128::from(WORTH_OF_A_CACHE * cached / marks.len().max(1) as u64),
        )
    };
    let chosen = near.or_else(|| sample.into_iter().max_by_key(merit))?.0.clone();
    peers.get_mut(&chosen)?.sent += 1;
    Some(chosen)
}

fn room(peer: &Peer) -> i128 {
    i128::from(peer.report.load.free_bytes) - i128::from(peer.sent * COST_OF_A_START)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aenv_types::Memory;

    use super::*;
    use crate::{Address, Load, Profile, RecentLayers, Report};

    fn platform(vmm: &str) -> Platform {
        Platform { vmm: vmm.into(), cpu: "any".into(), features: Default::default() }
    }

    /// Nodes named by their numbers, each with room for 100 starts unless `adjust` says otherwise.
    fn nodes(count: usize, adjust: impl Fn(usize, &mut Report)) -> HashMap<Id, Peer> {
        let node = |number: usize| {
            let profile = Profile {
                name: String::new(),
                version: String::new(),
                address: Address { authority: String::new(), certificate: None },
                platform: platform("usual"),
                lease: Duration::from_secs(30),
                key_hash: Id::random(),
            };
            let load = Load { free_bytes: 100 * COST_OF_A_START, ..Load::default() };
            let mut report = Report { profile, load, is_open: true };
            adjust(number, &mut report);
            (number.to_string().try_into().unwrap(), Peer::new(report, 0, None))
        };
        (0..count).map(node).collect()
    }

    fn tally(mut nodes: HashMap<Id, Peer>, need: &Need, starts: usize) -> Vec<usize> {
        let (mut counts, mut random) = (vec![0; nodes.len()], fastrand::Rng::with_seed(1));
        let chosen = (0..starts).filter_map(|_| choose(&mut nodes, need, &mut random));
        chosen.for_each(|node| counts[node.as_str().parse::<usize>().unwrap()] += 1);
        counts
    }

    #[test]
    fn a_burst_between_two_reports_levels_free_memory() {
        let fuller =
            |number, report: &mut Report| report.load.free_bytes -= number as u64 * 10 * COST_OF_A_START;
        assert_eq!(tally(nodes(3, fuller), &Need::default(), 60), [30, 20, 10]);
    }

    #[test]
    fn only_a_node_that_can_and_will_run_it_is_chosen() {
        let memory = Memory {
            layers: vec![],
            state: Id::random(),
            platform: platform("usual"),
            modules: None,
            is_synced: false,
        };
        let (snapshot, full) =
            (Snapshot { memory: Some(memory), ..Snapshot::default() }, "3".to_owned().try_into().unwrap());
        let unfit = |number, report: &mut Report| match number {
            0 => report.profile.platform = platform("other"),
            1 => report.load.is_draining = true,
            2 => report.is_open = false,
            _ => {}
        };
        let need = &Need { not_on: Some(full), ..Need::of(&snapshot) };
        assert_eq!(tally(nodes(5, unfit), need, 9), [0, 0, 0, 0, 9]);
        assert_eq!(tally(nodes(4, unfit), need, 9), [0; 4]);
        assert_eq!(tally(nodes(3, unfit), &Need::default(), 9), [9, 0, 0], "a disk alone runs anywhere");
    }

    #[test]
    fn one_cache_among_many_nodes_draws_some_starts_but_not_all() {
        let snapshot = Snapshot { disk: vec![Id::random(), Id::random()], ..Snapshot::default() };
        let mut recent = RecentLayers::default();
        recent.add(&snapshot);
        let cached = |number, report: &mut Report| {
            if number == 7 {
                report.load.layers = recent.sketch();
            }
        };
        let need = &Need::of(&snapshot);
        assert_eq!(tally(nodes(200, cached), need, 8)[7], 8);
        assert!(tally(nodes(200, cached), need, 100)[7] <= 10);
    }

    #[test]
    fn the_near_node_is_taken_until_it_is_full() {
        let near = "0".to_owned().try_into().unwrap();
        assert_eq!(tally(nodes(2, |_, _| ()), &Need { near: Some(near), ..Need::default() }, 130), [100, 30]);
    }
}
