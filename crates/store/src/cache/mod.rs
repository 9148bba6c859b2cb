//! A bounded cache of chunks of remote objects, in two files: fixed-size slots, and an index of what is in each.
//!
//! Nothing is synced. Each entry has a checksum, which is tested when a chunk from before a restart is first read.

mod policy;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Condvar, Mutex};
use std::time::Instant;

use aenv_sync::lock;
use serde::{Deserialize, Serialize};

use self::policy::Policy;
use crate::in_memory;

pub(crate) const CHUNK: u64 = 64 << 10;
/// The size of an index entry: a key, a length and a checksum.
const ENTRY: usize = 24;

/// Identifies a chunk. Zero marks an empty slot.
pub(crate) type Key = u128;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct CacheReport {
    pub held_bytes: u64,
    pub fetches: u64,
    pub fetched_bytes: u64,
    /// How often a reader had to wait for a fetch, its own or another's.
    pub waits: u64,
}

pub struct Cache {
    slots: File,
    index: File,
    state: Mutex<State>,
    landed: Condvar,
}

#[derive(Default)]
struct State {
    places: HashMap<Key, Place>,
    policy: Policy,
    /// The chunks that some thread is fetching.
    claimed: HashSet<Key>,
    insertions: u64,
    report: CacheReport,
}

#[derive(Clone, Copy)]
struct Place {
    slot: usize,
    length: u32,
    /// Distinguishes this copy from a later one of the same chunk, in case the slot is reused during a read.
    insertion: u64,
    untested_checksum: Option<u32>,
}

impl Cache {
    pub fn open(directory: &Path, bound: u64) -> io::Result<Self> {
        std::fs::create_dir_all(directory)?;
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        Self::on(options.open(directory.join("slots.1"))?, options.open(directory.join("index.1"))?, bound)
    }

    /// A small cache in unnamed files, which disappear when it is dropped.
    pub fn temporary(directory: &Path) -> io::Result<Self> {
        Self::on(tempfile::tempfile_in(directory)?, tempfile::tempfile_in(directory)?, 64 << 20)
    }

    fn on(slots: File, index: File, bound: u64) -> io::Result<Self> {
        // 2% of the bound is left for the filesystem's metadata.
        let capacity = (bound - bound / 50) / (CHUNK + ENTRY as u64);
        let count = capacity.min(index.metadata()?.len() / ENTRY as u64);
        index.set_len(count * ENTRY as u64).and(slots.set_len(count * CHUNK))?;
        let mut entries = vec![0; in_memory(count) * ENTRY];
        index.read_exact_at(&mut entries, 0)?;

        let parse = |(slot, entry): (usize, &[u8; ENTRY])| {
            let [key @ .., a, b, c, d, e, f, g, h] = *entry;
            let length = u32::from_le_bytes([a, b, c, d]);
            let untested_checksum = Some(u32::from_le_bytes([e, f, g, h]));
            (Key::from_le_bytes(key), Place { slot, length, insertion: 0, untested_checksum })
        };
        let entries = entries.as_chunks().0.iter().enumerate().map(parse);
        let policy = Policy::new(in_memory(capacity), entries.clone().map(|(key, _)| key));
        let places = entries.filter(|(key, place)| *key != 0 && u64::from(place.length) <= CHUNK).collect();
        let state = State { places, policy, ..State::default() };
        Ok(Self { slots, index, state: state.into(), landed: Condvar::new() })
    }

    pub fn report(&self) -> CacheReport {
        let state = lock(&self.state);
        CacheReport { held_bytes: state.places.len() as u64 * CHUNK, ..state.report }
    }

    pub(crate) fn count(&self, add: impl FnOnce(&mut CacheReport)) {
        add(&mut lock(&self.state).report);
    }

    /// Fills `buffer` from `offset` in the chunk. Returns false on a miss.
    pub(crate) fn read(&self, key: Key, buffer: &mut [u8], offset: u64) -> bool {
        let Some(place) = lock(&self.state).places.get(&key).copied() else { return false };
        let start = place.slot as u64 * CHUNK;
        let passes = |expected| {
            let mut chunk = vec![0; place.length as usize];
            self.slots.read_exact_at(&mut chunk, start).is_ok() && checksum(key, &chunk) == expected
        };
        let is_good = offset + buffer.len() as u64 <= place.length.into()
            && place.untested_checksum.is_none_or(passes)
            && self.slots.read_exact_at(buffer, start + offset).is_ok();

        let state = &mut *lock(&self.state);
        // The slot may have gone to another chunk meanwhile.
        let is_same = |now: &&mut Place| now.slot == place.slot && now.insertion == place.insertion;
        match state.places.get_mut(&key).filter(is_same) {
            Some(now) if is_good => {
                now.untested_checksum = None;
                state.policy.touch(place.slot, Instant::now());
                return true;
            }
            Some(_) => _ = state.places.remove(&key),
            None => {}
        }
        false
    }

    /// Failures, such as a full disk, are ignored: they only cost a later fetch.
    pub(crate) fn insert(&self, key: Key, chunk: &[u8]) {
        let slot = {
            let state = &mut *lock(&self.state);
            if state.places.contains_key(&key) {
                return;
            }
            let Some((slot, old)) = state.policy.vacate() else { return };
            if state.places.get(&old).is_some_and(|place| place.slot == slot) {
                state.places.remove(&old);
            }
            slot
        };
        let length = u32::try_from(chunk.len()).expect("a chunk is small");
        let entry =
            [&key.to_le_bytes()[..], &length.to_le_bytes(), &checksum(key, chunk).to_le_bytes()].concat();
        let written = self.slots.write_all_at(chunk, slot as u64 * CHUNK);
        let indexed = self.index.write_all_at(&entry, (slot * ENTRY) as u64);

        let state = &mut *lock(&self.state);
        state.policy.admit(slot, key);
        state.insertions += 1;
        if written.is_ok() && indexed.is_ok() {
            let place = Place { slot, length, insertion: state.insertions, untested_checksum: None };
            state.places.insert(key, place);
        }
    }

    pub(crate) fn remove(&self, key: Key) {
        let state = &mut *lock(&self.state);
        if let Some(place) = state.places.remove(&key) {
            let _ = self.index.write_all_at(&[0; ENTRY], (place.slot * ENTRY) as u64);
        }
    }

    /// Claims `keys` for the caller to fetch, up to the first one that is cached or claimed already.
    pub(crate) fn claim(&self, keys: impl Iterator<Item = Key>) -> Claim<'_> {
        let state = &mut *lock(&self.state);
        let keys =
            keys.take_while(|key| !state.places.contains_key(key) && state.claimed.insert(*key)).collect();
        Claim { cache: self, keys }
    }

    /// Blocks until no thread is fetching `key`.
    pub(crate) fn wait_for(&self, key: Key) {
        drop(self.landed.wait_while(lock(&self.state), |state| state.claimed.contains(&key)));
    }
}

pub(crate) struct Claim<'a> {
    cache: &'a Cache,
    pub(crate) keys: Vec<Key>,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if !self.keys.is_empty() {
            let mut state = lock(&self.cache.state);
            self.keys.iter().for_each(|key| _ = state.claimed.remove(key));
            self.cache.landed.notify_all();
        }
    }
}

fn checksum(key: Key, chunk: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(&key.to_le_bytes()), chunk)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_outlive_a_restart_unless_they_are_torn_or_past_a_new_bound() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache::open(directory.path(), 20 * CHUNK).unwrap();
        (1..=15).for_each(|number| cache.insert(number.into(), &vec![number; in_memory(CHUNK)]));
        cache.slots.write_all_at(b"torn", CHUNK + 100).unwrap();

        let cache = Cache::open(directory.path(), 5 * CHUNK).unwrap();
        let read = |key| Some([0]).and_then(|mut byte| cache.read(key, &mut byte, 7).then_some(byte[0]));
        assert_eq!([1, 2, 3, 15].map(read), [Some(1), None, Some(3), None]);
        (100..200).for_each(|key| cache.insert(key, &vec![1; in_memory(CHUNK)]));
        assert!(crate::allocated_bytes(directory.path()) <= 5 * CHUNK);
    }
}
