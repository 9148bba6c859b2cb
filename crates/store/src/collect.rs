//! Garbage collection, which needs no lock and no word with the other servers that use the bucket.
//!
//! Whatever a server needs is in a hold, is reachable from a root, or was written within the grace period. A need passes
//! from one root to another only through a new manifest or an ended root, and both count as needed for that period.
//! Holds are read before roots, and roots before manifests, so a need that was handed on meanwhile is still seen.
//!
//! An upload is in a hold from before its first byte until its root has landed. So either a collection reads that hold
//! or that root, or the upload began after the collection did and its objects are young, however the bucket dates them.

use std::hash::{BuildHasher, Hash, RandomState};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use aenv_types::{BaseSnapshotRoot, Holder, Id, Snapshot};
use serde::Serialize;

use crate::hold::Hold;
use crate::references::references;
use crate::store::WIDTH;
use crate::{Conversion, Shelf, Store, in_parallel};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Collected {
    pub kept: u64,
    pub kept_bytes: u64,
    pub deleted: u64,
    #[serde(skip)]
    marks: Marks,
}

impl Collected {
    /// Whether an image that stays in the store needs the login of this name. Rarely, it says so of one that none does.
    pub fn needs_login(&self, name: &Id) -> bool {
        self.marks.has(name)
    }
}

/// A Bloom filter, so its size is fixed: 32 MiB err about once in 500 when they hold twenty million marks. An error
/// only keeps some garbage until the next run, which hashes differently.
struct Marks {
    bits: Vec<AtomicU64>,
    hasher: RandomState,
}

impl Marks {
    const WORDS: usize = 4 << 20;

    fn places(&self, id: impl Hash) -> impl Iterator<Item = (&AtomicU64, u64)> {
        (0..6u8)
            .map(move |round| self.hasher.hash_one((round, &id)))
            .map(|hash| (&self.bits[crate::in_memory((hash >> 6) % Self::WORDS as u64)], 1 << (hash % 64)))
    }

    fn add(&self, id: impl Hash) {
        self.places(id).for_each(|(word, bit)| _ = word.fetch_or(bit, Relaxed));
    }

    fn has(&self, id: impl Hash) -> bool {
        self.places(id).all(|(word, bit)| word.load(Relaxed) & bit != 0)
    }
}

impl Store {
    /// Deletes what nothing has needed for `grace`, which must be longer than any create or pull takes.
    /// If anything that might hold something cannot be read, nothing below it is deleted.
    pub fn collect(
        &self,
        grace: Duration,
        also_held: impl Iterator<Item = io::Result<Id>>,
    ) -> io::Result<Collected> {
        let horizon = SystemTime::now().checked_sub(grace).unwrap_or(SystemTime::UNIX_EPOCH);
        let marks = Marks {
            bits: (0..Marks::WORDS).map(|_| AtomicU64::new(0)).collect(),
            hasher: RandomState::new(),
        };
        let [kept, kept_bytes, deleted] = [0; 3].map(AtomicU64::new);
        // `keep` is also told whether the object is young.
        let sweep = |shelf: Shelf, keep: &(dyn Fn(&Id, bool) -> io::Result<bool> + Sync)| {
            in_parallel(self.bucket.list(shelf.name()), WIDTH, |object| {
                let object = object?;
                let is_young = object.modified > horizon;
                // What has no ID is a write that is under way, or was when its writer died.
                let stays =
                    Id::try_from(object.name.clone()).map_or(Ok(is_young), |id| keep(&id, is_young))?;
                if !stays {
                    deleted.fetch_add(1, Relaxed);
                    return self.bucket.delete(&shelf.key(object.name));
                }
                kept.fetch_add(1, Relaxed);
                kept_bytes.fetch_add(object.size, Relaxed);
                Ok(())
            })
        };

        also_held.into_iter().try_for_each(|manifest| manifest.map(|id| marks.add(&id)))?;
        sweep(Shelf::Holds, &|id, _| {
            let Some(hold) = self.stored::<Hold>(Shelf::Holds, id)? else { return Ok(true) };
            let holds = hold.until > horizon;
            hold.objects.iter().filter(|_| holds).for_each(|id| marks.add(id));
            Ok(holds)
        })?;
        sweep(Shelf::Roots, &|id, _| self.mark_root(id, horizon, &marks))?;
        sweep(Shelf::Manifests, &|id, is_young| {
            let stays = is_young || marks.has(id);
            if is_young || (stays && !marks.has(("followed", id))) {
                self.mark_manifest(id, &marks)?;
            }
            Ok(stays)
        })?;
        sweep(Shelf::Conversions, &|id, is_young| {
            let Some(conversion) = self.stored::<Conversion>(Shelf::Conversions, id)? else {
                return Ok(true);
            };
            let layer = conversion.layer(id);
            match conversion.retired_at {
                Some(at) if at <= horizon => return Ok(false),
                // A pull may have just found it, so its layer stays for one more period.
                None if !is_young && !marks.has(&layer) => {
                    let retired = Conversion { retired_at: Some(SystemTime::now()), ..conversion };
                    // A full disk must not stop the collection. The next one tries again.
                    let _ = self.replace(Shelf::Conversions, id, &retired);
                }
                _ => {}
            }
            marks.add(&layer);
            Ok(true)
        })?;
        for shelf in [Shelf::Layers, Shelf::States, Shelf::Traces] {
            sweep(shelf, &|id, is_young| Ok(is_young || marks.has(id)))?;
        }
        sweep(Shelf::Multiparts, &|id, is_young| {
            let stays = is_young || marks.has(id);
            if !stays {
                self.bucket.abort_upload(id.as_str())?;
            }
            Ok(stays)
        })?;
        Ok(Collected {
            kept: kept.into_inner(),
            kept_bytes: kept_bytes.into_inner(),
            deleted: deleted.into_inner(),
            marks,
        })
    }

    /// Says whether it still holds. Its times are its own: it may have changed since it was listed.
    fn mark_root(&self, id: &Id, horizon: SystemTime, marks: &Marks) -> io::Result<bool> {
        // A root with no manifest, such as a cluster's mark, is never entered and so stays.
        let mut followed = Vec::new();
        while let Some(BaseSnapshotRoot { root, until }) = self
            .stored::<BaseSnapshotRoot>(Shelf::Roots, id)?
            .filter(|dated| dated.root.manifests != followed)
        {
            let end = match root.holder {
                Holder::Ended { at: end }
                | Holder::RunningSandbox { until: end }
                | Holder::Build { until: end } => Some(end),
                Holder::BaseSnapshot => until,
                Holder::Template(_) | Holder::PausedSandbox(_) => None,
            };
            if end.is_some_and(|end| end <= horizon) {
                return Ok(false);
            }
            if root.holder == Holder::BaseSnapshot && until.is_none() {
                let until = Some(SystemTime::now() + BaseSnapshotRoot::TIME_TO_UPGRADE);
                // On a full disk this is left to the next collection, and this one goes on to make room.
                let _ = self.replace(Shelf::Roots, id, &BaseSnapshotRoot { root: root.clone(), until });
            }
            let were_there = root
                .manifests
                .iter()
                .map(|id| self.mark_manifest(id, marks))
                .collect::<io::Result<Vec<_>>>()?;
            // Otherwise the root may have moved on, and another collection have taken what it left.
            if !were_there.contains(&false) {
                break;
            }
            followed = root.manifests;
        }
        Ok(true)
    }

    /// Says whether it is there.
    fn mark_manifest(&self, id: &Id, marks: &Marks) -> io::Result<bool> {
        let Some(manifest) = self.stored::<Snapshot>(Shelf::Manifests, id)? else { return Ok(false) };
        marks.add(id);
        marks.add(("followed", id));
        references(&manifest).iter().for_each(|id| marks.add(id));
        Ok(true)
    }
}

#[cfg(test)]
mod tests;
