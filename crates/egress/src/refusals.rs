//! What a sandbox's rules have refused.

use std::collections::BTreeMap;
use std::sync::Mutex;

use aenv_net::{MAX_REFUSED, Namespace};
use aenv_sync::lock;
use aenv_types::{VmId, random_hex};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Refusal {
    /// Lasts as long as the count does. Another counter for the same destination starts from nothing.
    pub counter: String,
    /// `None` stands for those that there was no room to count.
    pub destination: Option<String>,
    pub count: u64,
}

#[derive(Default)]
pub(crate) struct Refusals(Mutex<State>);

#[derive(Default)]
struct State {
    /// How often the resolver and the proxy have refused each name.
    lookups: BTreeMap<String, u64>,
    /// The counts at the last reading.
    reported: BTreeMap<Option<String>, u64>,
    /// The counter of packets, which outlasts this process, and that of lookups, which does not.
    counters: Option<(VmId, String)>,
}

impl Refusals {
    pub(crate) fn note(&self, name: &str) {
        let lookups = &mut lock(&self.0).lookups;
        if lookups.len() < MAX_REFUSED || lookups.contains_key(name) {
            *lookups.entry(name.into()).or_default() += 1;
        }
    }

    /// Returns the names and addresses whose counts have changed since the last call, each with its whole count.
    pub(crate) fn changed(&self, namespace: &Namespace, vm: VmId) -> Vec<Refusal> {
        let packets = aenv_net::refused_packets(namespace).unwrap_or_default();
        let State { lookups, reported, counters } = &mut *lock(&self.0);
        // After an eviction, another VM goes on with the same counts.
        let (vm, own) = counters.get_or_insert_with(|| (vm, random_hex(8)));
        let mut all = Vec::new();
        for (counter, counts) in [(vm.as_str(), packets), (own, Vec::from_iter(lookups.clone()))] {
            let unlisted = (counts.len() >= MAX_REFUSED).then_some((None, 0));
            for (destination, count) in
                counts.into_iter().map(|(name, count)| (Some(name), count)).chain(unlisted)
            {
                all.push(Refusal { counter: counter.into(), destination, count });
            }
        }
        all.retain(|it| reported.insert(it.destination.clone(), it.count) != Some(it.count));
        all
    }
}
