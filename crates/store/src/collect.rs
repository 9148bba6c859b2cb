//! Mark-and-sweep garbage collection. It needs no lock, and no coordination with other servers that use the bucket.
//!
//! Every object that a server needs is in a hold, is reachable from a GC root, or was written within the grace period.
//! An object passes from one root to another only through a new manifest or an ended root, and both protect it for the
//! grace period. Holds are read before roots, and roots before manifests, so an object that moves meanwhile is marked.
//!
//! An upload is in a hold from before its first byte until its root is stored. So a collection either reads that hold
//! or that root, or it began before the upload did, and then the objects are young however the bucket dates them.

use std::collections::{BTreeSet, HashSet};
use std::hash::RandomState;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use aenv_sync::lock;
use aenv_types::{BaseSnapshotRoot, Holder, Id, ManifestId, Snapshot};
use fastbloom::AtomicBloomFilter;
use serde::{Deserialize, Serialize};

use crate::bucket::{Bucket, REQUESTS_AT_ONCE};
use crate::references::references;
use crate::{Conversion, Shelf, in_parallel};

/// A hold protects objects that no GC root in the bucket names: an upload under way, or a running VM's layers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hold {
    /// These objects need not be in the bucket yet.
    pub(crate) objects: BTreeSet<Id>,
    pub(crate) until: SystemTime,
}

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
    /// Whether an image that stays in the store needs the registry login `name`. There are rare false positives.
    pub fn needs_login(&self, name: &Id) -> bool {
        self.marks.needed.contains(name)
    }
}

pub(crate) const MARK_BITS: usize = 256 << 20;

struct Marks {
    /// The IDs of the objects that stay, as a Bloom filter of 32 MiB. With twenty million marks, about one lookup in 500
    /// is a false positive. That only keeps some garbage until the next run, which hashes differently.
    needed: AtomicBloomFilter<RandomState>,
    /// The manifests whose references have been marked. A false positive here would delete their layers, so this is a
    /// set of whole 64-bit hashes.
    followed: Mutex<HashSet<u64>>,
}

pub(crate) fn collect(
    bucket: &dyn Bucket,
    mark_bits: usize,
    grace: Duration,
    also_held: impl Iterator<Item = io::Result<ManifestId>>,
) -> io::Result<Collected> {
    let horizon = SystemTime::now().checked_sub(grace).unwrap_or(SystemTime::UNIX_EPOCH);
    let needed = AtomicBloomFilter::with_num_bits(mark_bits).hasher(RandomState::new()).hashes(6);
    let marks = Marks { needed, followed: Mutex::default() };
    let [kept, kept_bytes, deleted] = [0; 3].map(AtomicU64::new);
    // The second argument of `keep` says whether the object was written within the grace period.
    let sweep = |shelf: Shelf, keep: &(dyn Fn(&Id, bool) -> io::Result<bool> + Sync)| {
        in_parallel(bucket.list(shelf.name()), REQUESTS_AT_ONCE, |object| {
            let object = object?;
            let is_young = object.modified > horizon;
            // A name that is not an ID is a temporary file, of a write that is under way or whose writer died.
            let stays = Id::try_from(object.name.clone()).map_or(Ok(is_young), |id| keep(&id, is_young))?;
            if !stays {
                deleted.fetch_add(1, Relaxed);
                return bucket.delete(&shelf.key(object.name));
            }
            kept.fetch_add(1, Relaxed);
            kept_bytes.fetch_add(object.size, Relaxed);
            Ok(())
        })
    };

    for manifest in also_held {
        marks.needed.insert(&Id::from(manifest?));
    }
    sweep(Shelf::Holds, &|id, _| {
        let Some(hold) = bucket.document::<Hold>(Shelf::Holds, id)? else { return Ok(true) };
        let holds = hold.until > horizon;
        marks.needed.insert_all(hold.objects.iter().filter(|_| holds));
        Ok(holds)
    })?;
    sweep(Shelf::Roots, &|id, _| mark_root(bucket, id, horizon, &marks))?;
    sweep(Shelf::Manifests, &|id, is_young| {
        let stays = is_young || marks.needed.contains(id);
        if is_young || (stays && !lock(&marks.followed).contains(&marks.needed.source_hash(id))) {
            mark_manifest(bucket, id, &marks)?;
        }
        Ok(stays)
    })?;
    sweep(Shelf::Conversions, &|id, is_young| {
        let Some(conversion) = bucket.document::<Conversion>(Shelf::Conversions, id)? else {
            return Ok(true);
        };
        let layer = Id::from(conversion.layer(id));
        match conversion.retired_at {
            Some(at) if at <= horizon => return Ok(false),
            // A pull may have just found this conversion, so its layer stays for one more grace period.
            None if !is_young && !marks.needed.contains(&layer) => {
                let retired = Conversion { retired_at: Some(SystemTime::now()), ..conversion };
                // A full disk must not stop the collection. The next one tries again.
                let _ = bucket.put_document(Shelf::Conversions, id, &retired);
            }
            _ => {}
        }
        marks.needed.insert(&layer);
        Ok(true)
    })?;
    for shelf in [Shelf::Layers, Shelf::States, Shelf::Traces] {
        sweep(shelf, &|id, is_young| Ok(is_young || marks.needed.contains(id)))?;
    }
    sweep(Shelf::Multiparts, &|id, is_young| {
        let stays = is_young || marks.needed.contains(id);
        if !stays {
            bucket.abort_upload(id.as_str())?;
        }
        Ok(stays)
    })?;
    let [kept, kept_bytes, deleted] = [kept, kept_bytes, deleted].map(AtomicU64::into_inner);
    Ok(Collected { kept, kept_bytes, deleted, marks })
}

/// Marks what a GC root needs, and returns whether the root stays. This goes by the times inside the root and not
/// by the listing's, because the root may have been replaced since it was listed.
fn mark_root(bucket: &dyn Bucket, id: &Id, horizon: SystemTime, marks: &Marks) -> io::Result<bool> {
    // A root with no manifest, such as a cluster's marker, skips this loop and so stays.
    let mut last_read = Vec::new();
    let read = || bucket.document::<BaseSnapshotRoot>(Shelf::Roots, id);
    while let Some(BaseSnapshotRoot { root, until }) = read()?.filter(|it| it.root.manifests != last_read) {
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
        // The first release gave a base snapshot's root no expiry.
        if root.holder == Holder::BaseSnapshot && until.is_none() {
            let until = Some(SystemTime::now() + BaseSnapshotRoot::TIME_TO_UPGRADE);
            // On a full disk the next collection dates the root, and this one goes on to free space.
            let _ = bucket.put_document(Shelf::Roots, id, &BaseSnapshotRoot { root: root.clone(), until });
        }
        let mut were_all_there = true;
        for manifest in &root.manifests {
            were_all_there &= mark_manifest(bucket, manifest, marks)?;
        }
        // If a manifest is missing, the root may have been replaced and its old manifest collected: read it again.
        if were_all_there {
            break;
        }
        last_read = root.manifests;
    }
    Ok(true)
}

/// Marks a manifest and all that it refers to. Returns false if the manifest is missing.
fn mark_manifest(bucket: &dyn Bucket, id: &Id, marks: &Marks) -> io::Result<bool> {
    let Some(manifest) = bucket.document::<Snapshot>(Shelf::Manifests, id)? else { return Ok(false) };
    marks.needed.insert(id);
    lock(&marks.followed).insert(marks.needed.source_hash(id));
    marks.needed.insert_all(&references(&manifest));
    Ok(true)
}

#[cfg(test)]
mod tests;
