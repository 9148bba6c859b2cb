//! A semaphore that is fair between groups of callers, such as projects.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use crate::lock;

/// A free permit goes to the waiting group that holds the fewest, and among equals to the one that was served longest
/// ago. So a group's long queue delays another group by one permit's time at most.
pub struct FairSemaphore<K: Clone + Eq + Hash>(Arc<Mutex<State<K>>>);

/// Dropping it passes it on.
pub struct FairPermit<K: Clone + Eq + Hash> {
    /// It is `None` if the waiter had given up, so that dropping the permit frees nothing.
    state: Option<Arc<Mutex<State<K>>>>,
    key: K,
}

struct State<K: Clone + Eq + Hash> {
    free: usize,
    grants: u64,
    groups: HashMap<K, Group<K>>,
}

struct Group<K: Clone + Eq + Hash> {
    held: usize,
    last_grant: u64,
    waiters: VecDeque<oneshot::Sender<FairPermit<K>>>,
}

impl<K: Clone + Eq + Hash> FairSemaphore<K> {
    pub fn new(permits: usize) -> Self {
        Self(Arc::new(Mutex::new(State { free: permits, grants: 0, groups: HashMap::new() })))
    }

    /// Dropping the future gives up its place.
    pub async fn acquire(&self, key: &K) -> FairPermit<K> {
        let (sender, permit) = oneshot::channel();
        let new = || Group { held: 0, last_grant: 0, waiters: VecDeque::new() };
        lock(&self.0).groups.entry(key.clone()).or_insert_with(new).waiters.push_back(sender);
        grant(&self.0);
        permit.await.expect("a waiter leaves the queue only with a permit")
    }
}

impl<K: Clone + Eq + Hash> Drop for FairPermit<K> {
    fn drop(&mut self) {
        let Some(shared) = self.state.take() else { return };
        let mut state = lock(&shared);
        state.free += 1;
        state.groups.entry(self.key.clone()).and_modify(|group| group.held -= 1);
        drop(state);
        grant(&shared);
    }
}

fn grant<K: Clone + Eq + Hash>(shared: &Arc<Mutex<State<K>>>) {
    let State { free, grants, groups } = &mut *lock(shared);
    while *free > 0
        && let Some((key, group)) = groups
            .iter_mut()
            .filter(|(_, group)| !group.waiters.is_empty())
            .min_by_key(|(_, group)| (group.held, group.last_grant))
        && let Some(waiter) = group.waiters.pop_front()
    {
        match waiter.send(FairPermit { state: Some(shared.clone()), key: key.clone() }) {
            Ok(()) => {
                *free -= 1;
                *grants += 1;
                group.held += 1;
                group.last_grant = *grants;
            }
            Err(mut unwanted) => unwanted.state = None,
        }
    }
    groups.retain(|_, group| group.held > 0 || !group.waiters.is_empty());
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_newcomer_passes_another_groups_queue() {
        let semaphore = FairSemaphore::new(1);
        let first = semaphore.acquire(&"greedy").now_or_never().unwrap();
        let mut waiters = [&"greedy", &"greedy", &"modest"].map(|key| semaphore.acquire(key).boxed());
        assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        let [gives_up, mut greedy, modest] = waiters;

        drop((gives_up, first));
        assert!((&mut greedy).now_or_never().is_none());
        drop(modest.now_or_never().unwrap());
        drop(greedy.now_or_never().unwrap());
        assert!(lock(&semaphore.0).groups.is_empty());
    }
}
