//! Copies one bucket into another.

use std::collections::BTreeSet;
use std::io;

use aenv_types::{GcRoot, Holder, Id};

use crate::bucket::REQUESTS_AT_ONCE;
use crate::{Shelf, Store, found, in_parallel};

const PART: u64 = 8 << 20;

/// Copies what `target` lacks, each object after those that it names. Until their GC roots have arrived, a hold
/// protects the objects from the target's collections. Nothing may be changing `source`.
pub fn copy_missing(source: &Store, target: &Store) -> io::Result<()> {
    let holder = Id::derived(&[b"copy", source.staging().id.as_str().as_bytes()]);
    let objects =
        [Shelf::Layers, Shelf::States, Shelf::Manifests].into_iter().flat_map(|shelf| source.ids(shelf));
    target.hold(&holder, objects.collect::<io::Result<_>>()?)?;
    // A collection that began before the hold may delete an object, so a second round copies what is missing again.
    for shelf in Shelf::ALL.repeat(2) {
        in_parallel(source.ids(shelf), REQUESTS_AT_ONCE, |id| {
            let id = id?;
            if keeps_own(target, shelf, &id)? { Ok(()) } else { copy(source, target, &shelf.key(id)) }
        })?;
    }
    target.hold(&holder, BTreeSet::new())
}

/// Whether `target` has a copy that must stay. A record's GC root is overwritten, since it may be from an earlier copy.
fn keeps_own(target: &Store, shelf: Shelf, id: &Id) -> io::Result<bool> {
    if shelf == Shelf::Roots {
        let root: Option<GcRoot> = target.bucket().document(shelf, id)?;
        return Ok(matches!(root, Some(GcRoot { holder: Holder::BaseSnapshot | Holder::Build { .. }, .. })));
    }
    Ok(found(target.bucket().size(shelf, id))?.is_some())
}

fn copy(source: &Store, target: &Store, key: &str) -> io::Result<()> {
    target.bucket().put_large(key, source.bucket().read(key, 0..1)?.size, &|output| {
        let mut offset = 0;
        loop {
            let piece = source.bucket().read(key, offset..offset + PART)?;
            output.write_all(&piece.bytes)?;
            offset += PART;
            if offset >= piece.size {
                return Ok(());
            }
        }
    })
}
